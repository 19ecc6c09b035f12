//! The ways to misread a descale.

use super::terms::*;
use DescaleRule::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Of {
    K,
    V,
    /// K and V.
    Both,
    Q,
    /// Q, K and V.
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DescaleRule {
    DescaleIgnored(Of),
    DescaleInverted(Of),
    DescaleTwice(Of),
    DescaleOfTheOther(Of),
    DescaleOfFirstHead(Of),
    DescaleOfFirstSequence(Of),
    DescaleOfFirstToken(Of),
    DescaleAfterSoftcap,
}

pub fn rules() -> Vec<(Rank, Rule)> {
    let of_one = [DescaleOfFirstHead, DescaleOfFirstSequence, DescaleOfFirstToken, DescaleOfTheOther];
    let all = [DescaleIgnored, DescaleInverted, DescaleTwice].into_iter().chain(of_one);
    let of_each = all.flat_map(|rule| [Of::K, Of::V, Of::Both, Of::Q, Of::All].map(rule));
    Rank::OfAnAddend.of(of_each.chain([DescaleAfterSoftcap]))
}

impl Of {
    /// `sentence` has `{}` for the descale's name. `used` is given that descale and the other tensor's.
    fn misread(self, sentence: &str, used: fn(&Tensor, &Tensor) -> Tensor) -> Entry {
        let name =
            ["K's descale", "V's descale", "Each descale of the cache", "Q's descale", "Each descale"][self as usize];
        Entry::changing(Cause::Descale, sentence.replace("{}", name), move |case| {
            let [of_k, of_v] = case.descales()?;
            let rescaled = |values: &Tensor, own: &Tensor, other: &Tensor| {
                values.with_descale(&used(own, other).with_descale(own, |used, own| used / own), |x, ratio| x * ratio)
            };
            let of_q = if matches!(self, Of::Q | Of::All) { Some(case.q_descale.as_ref()?) } else { None };
            let q = of_q.map_or(case.q.clone(), |own| rescaled(&case.q, own, own));
            let k = if matches!(self, Of::V | Of::Q) { case.k.clone() } else { rescaled(&case.k, of_k, of_v) };
            let v = if matches!(self, Of::K | Of::Q) { case.v.clone() } else { rescaled(&case.v, of_v, of_k) };
            Some(Case { q, k, v, ..case.clone() })
        })
    }
}

impl DescaleRule {
    pub fn entry(self) -> Entry {
        const LATE: &str = "K's descale is applied after the softcap, where it belongs before it.";
        match self {
            DescaleIgnored(of) => of.misread("{} is ignored.", |own, _| own.map(|_| 1.0)),
            DescaleInverted(of) => {
                of.misread("{} divides the codes, where it should multiply them.", |own, _| own.map(f32::recip))
            }
            DescaleTwice(of) => of.misread("{} is applied twice.", |own, _| own.map(|x| x * x)),
            DescaleOfTheOther(Of::Both) => {
                Of::Both.misread("The descales of K and V are swapped.", |_, other| other.clone())
            }
            DescaleOfTheOther(of) => of.misread("{} is taken from the other tensor.", |_, other| other.clone()),
            DescaleOfFirstHead(of) => of.misread("{} is taken from the first head.", |own, _| own.first_along(HEAD)),
            DescaleOfFirstSequence(of) => {
                of.misread("{} is taken from the first sequence.", |own, _| own.first_along(BATCH))
            }
            DescaleOfFirstToken(of) => of.misread("{} is taken from the first token.", |own, _| own.first_along(ROW)),
            DescaleAfterSoftcap => Entry::changing(Cause::Descale, LATE, descaled_after_softcap),
        }
    }
}

/// Each key then has a cap of its own, `d * cap`, so the difference that this makes goes into the bias.
fn descaled_after_softcap(case: &Case) -> Option<Case> {
    let (cap, descale, shape) = (case.softcap?, case.k_descale.as_ref()?, case.shape());
    let bias = Tensor::from_fn(shape.score_dims(), Dtype::F32, |at @ [b, head, row, key]| {
        let kv_head = head / shape.group();
        let products = std::iter::zip(case.q.row(b, head, row), case.k.row(b, kv_head, key));
        let score = case.effective_scale() * products.map(|(&q, &k)| f64::from(q) * f64::from(k)).sum::<f64>();
        let capped = |cap: f64| cap * (score / cap).tanh();
        let difference = capped(cap * f64::from(descale.broadcast_at([b, kv_head, key, 0]))) - capped(cap);
        difference as f32 + case.bias.as_ref().map_or(0.0, |own| own.broadcast_at(at))
    });
    Some(Case { bias: Some(bias), ..case.clone() })
}
