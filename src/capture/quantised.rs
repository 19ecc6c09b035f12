//! A capture's K and V, and perhaps its Q, as codes, with their descales.

use super::names::Role;
use super::raw::{Raw, Stored};
use super::{Reading, Tensors};
use crate::case::{Case, Code, Descales, Dims, Dtype, HEAD, Quantised, Shape, Tensor};
use anyhow::{Context, Result, bail, ensure};

impl Tensors {
    /// What K and V are stored as, if that is codes.
    pub(super) fn code(&self) -> Result<Option<Code>> {
        let [_, k, v] = self.inputs();
        match [k.stored, v.stored] {
            [Stored::Code(of_k), Stored::Code(of_v)] if of_k == of_v => Ok(Some(of_k)),
            [Stored::Code(_), _] | [_, Stored::Code(_)] => {
                bail!("`{}` and `{}` must both be codes of one dtype, or neither", k.name, v.name)
            }
            [Stored::Integer(1), _] => bail!("`{}` is uint8; if it holds fp8, view it as that dtype first", k.name),
            _ => Ok(None),
        }
    }
}

impl Reading {
    /// `of_tokens` are its sizes if each token has its own.
    fn descale(&self, raw: &Raw, shape: Shape, of_tokens: Dims) -> Result<(Descales, Tensor)> {
        let Shape { batch, kv_heads, .. } = shape;
        let by = |descales: Descales, dims| Ok((descales, Tensor::new(dims, Dtype::F32, raw.values.clone())));
        raw.floats()?;
        match *raw.shape {
            _ if raw.values.len() == 1 => by(Descales::Tensor, [1; 4]),
            [heads] if heads == kv_heads => by(Descales::Head, [1, heads, 1, 1]),
            [sequences, heads] if [sequences, heads] == [batch, kv_heads] => by(Descales::Head, [batch, heads, 1, 1]),
            ref own => {
                let fitting =
                    raw.with_last_axis().tensor(self.layout, Dtype::F32).ok().filter(|it| it.dims() == of_tokens);
                let wanted = format!("[1], [{batch}, {kv_heads}], or that of its tensor without the last axis");
                Ok((
                    Descales::Token,
                    fitting.with_context(|| format!("its shape is {own:?}, but it must be {wanted}"))?,
                ))
            }
        }
    }

    /// `case` has the codes as its K and V, and gets their values.
    pub(super) fn dequantise(&self, case: &mut Case, tensors: &Tensors) -> Result<()> {
        let (shape, output) = (case.shape(), case.out_dtype());
        let read = |role, dims| tensors.read(role, |raw| self.descale(raw, shape, dims));
        let of_q = read(Role::QDescale, Descales::Token.query_dims(shape))?;
        let [of_k, of_v] = [Role::KDescale, Role::VDescale].map(|role| read(role, Descales::Token.dims(shape)));
        let (of_k, of_v, [q, ..]) = (of_k?, of_v?, tensors.inputs());
        let of_q = match (q.stored, of_q) {
            (Stored::Code(own), _) if Some(own) != tensors.code()? => {
                bail!("`{}` is {own}, and K and V must be too", q.name)
            }
            (Stored::Code(_), of_q) => Some(of_q.context("Q is codes: store `q_descale`, as 1 if there is none")?),
            (_, Some((_, of_q))) if of_q.values().iter().any(|&x| x != 1.0) => {
                bail!("there is a `q_descale`, but Q is not codes; if it is applied already, pass --ignore")
            }
            _ => None,
        };
        let Some(dtype) = tensors.code()? else {
            let is_idle = of_k.iter().chain(&of_v).flat_map(|(_, it)| it.values()).all(|&x| x == 1.0);
            ensure!(
                is_idle,
                "there are descales, but K and V are not codes; if they are applied already, pass --ignore"
            );
            return Ok(());
        };
        let both =
            of_k.zip(of_v).context("K and V are codes: store `k_descale` and `v_descale`, as 1 if there are none")?;
        let ((by_k, of_k), (by_v, of_v)) = both;
        let value = |code: f32, descale: f32| if descale.is_subnormal() { 0.0 } else { code * descale };
        (case.k, case.v) = (case.k.with_descale(&of_k, value), case.v.with_descale(&of_v, value));
        // An unused slot may have any descale. Its values are cleared or refused, as those of other caches are.
        let descales = by_k.max(by_v).max(of_q.as_ref().map_or(by_k, |(by_q, _)| *by_q));
        let usable = |own: Tensor, dims| own.broadcast_to(dims).map(|x| if x.is_normal() { x.abs() } else { 1.0 });
        [case.k_descale, case.v_descale] = [of_k, of_v].map(|own| Some(usable(own, descales.dims(shape))));
        case.quantised = Some(Quantised { dtype, descales, output: of_q.as_ref().map(|_| output) });
        if let Some((by_q, mut of_q)) = of_q {
            if by_q == Descales::Head {
                of_q = of_q.select(HEAD, &Vec::from_iter((0..shape.q_heads).map(|head| head / shape.group())));
            }
            case.q = case.q.with_descale(&of_q, value);
            case.q_descale = Some(usable(of_q, descales.query_dims(shape)));
        }
        Ok(())
    }
}
