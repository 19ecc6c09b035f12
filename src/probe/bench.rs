//! Runs designed cases on a back end without holding them to what it has declared.

use crate::backend::Backend;
use crate::call::Call;
use crate::case::{COLUMN, Case, Dtype, Part, ROW, Shape, Tensor};
use crate::judge::Attempt;
use crate::limits::{Align, Causal, Limits, Promises, Route, Search};
use anyhow::Result;

pub(super) struct Bench<'a> {
    backend: &'a mut dyn Backend,
    dtype: Dtype,
}

impl<'a> Bench<'a> {
    pub fn new(backend: &'a mut dyn Backend, dtype: Dtype) -> Bench<'a> {
        Bench { backend, dtype }
    }

    pub fn limits(&self, route: usize) -> &Limits {
        &self.backend.description().routes[route].limits
    }

    pub fn has_default_scale(&self) -> bool {
        self.backend.description().has_default_scale
    }

    pub fn routes(&self, wanted: impl Fn(&Limits) -> bool) -> Vec<usize> {
        let takes = |&route: &usize| self.limits(route).dtypes.contains(&self.dtype) && wanted(self.limits(route));
        (0..self.backend.description().routes.len()).filter(takes).collect()
    }

    /// Like [`Bench::case_on`], on the first of the wanted routes.
    pub fn case(&self, wanted: impl Fn(&Limits) -> bool, q_len: usize, kv_len: usize) -> Option<(usize, Case)> {
        self.routes(wanted).into_iter().find_map(|route| Some((route, self.case_on(route, q_len, kv_len)?)))
    }

    /// Equal weights on a V of ones, with at least these lengths, and longer keys than queries if these are.
    pub fn case_on(&self, route: usize, q_len: usize, kv_len: usize) -> Option<Case> {
        let limits = self.limits(route);
        let rows = limits.q_lens.at_least(q_len)?;
        let keys = limits.kv_lens.at_least(if kv_len > q_len { rows + kv_len - q_len } else { kv_len })?;
        let wish = Shape { batch: 1, q_heads: 1, kv_heads: 1, q_len: rows, kv_len: keys, head_dim: 64, value_dim: 64 };
        let causal = limits.causal == Causal::Always;
        Some(Case { causal, ..Case::level(limits.fitted(wish, false), self.dtype, 1.0) })
    }

    /// The output (the log-sum-exp, if the case asks for it), if there is one.
    /// The back end's own options are used whatever alignment it assumes.
    pub fn run(&mut self, route: usize, case: &Case, adjust: impl Fn(&mut Call)) -> Result<Option<Tensor>> {
        let part = if case.lse { Part::Lse } else { Part::Out };
        let limits = Limits { align: Align::Any, nan_padding: true, lse: true, ..self.limits(route).clone() };
        let loose = Route { name: String::new(), limits, promises: Promises::default(), search: Search::default() };
        let case = loose.limits.restored(case);
        let mut call = Call::new(&case, &loose.limits, route);
        adjust(&mut call);
        Ok(Attempt::judged(&case, &call, self.backend.run(&call)?, &loose, None).results.remove(&part))
    }

    /// Which of some keys a row gives weight to.
    pub fn sees(&mut self, route: usize, case: &Case, row: usize, keys: &[usize]) -> Result<Option<Vec<bool>>> {
        let width = case.shape().value_dim;
        let mut seen = Vec::new();
        for keys in keys.chunks(width) {
            let one_hot =
                case.v.rebuilt(case.v.dims(), |index| f32::from(keys.get(index[COLUMN]) == Some(&index[ROW])));
            let Some(output) = self.run(route, &Case { v: one_hot, ..case.clone() }, |_| {})? else { return Ok(None) };
            seen.extend(output.row(0, 0, row)[..keys.len()].iter().map(|&weight| weight > 0.0));
        }
        Ok(Some(seen))
    }
}
