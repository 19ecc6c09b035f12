//! How large a case's intermediates can get.
//!
//! A case that overflows a format which correct code may use has no right
//! answer to hold anyone to. Such cases are never drawn and never judged.

use super::{COLUMN, Case, Dtype, Garbage, ROW, Tensor};
use crate::simd::vectorised;

/// Upper limits on a case's intermediates, hidden keys and padding included.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    /// Of `|q . k|`, unscaled.
    pub product: f64,
    /// Of `|scale * q . k|`.
    pub score: f64,
    /// Of the sum of the absolute coordinates of one query.
    pub query_sum: f64,
}

/// The largest sum over one row of `term(value, the same column of the first row)`.
#[inline(always)]
fn largest_row(tensor: &Tensor, term: impl Fn(f64, f64) -> f64) -> f64 {
    let width = tensor.dims()[COLUMN];
    let first = &tensor.values()[..width];
    vectorised!({
        let mut largest = 0.0f64;
        for row in tensor.values().chunks(width) {
            let ((chunks, rest), (bases, last_bases)) = (row.as_chunks::<8>(), first.as_chunks::<8>());
            let mut lanes = [0.0; 8];
            for (values, bases) in chunks.iter().zip(bases) {
                for lane in 0..8 {
                    lanes[lane] += term(values[lane].into(), bases[lane].into());
                }
            }
            let rest: f64 = rest.iter().zip(last_bases).map(|(&x, &base)| term(x.into(), base.into())).sum();
            largest = largest.max(lanes.iter().sum::<f64>() + rest);
        }
        largest
    })
}

fn largest_norm(tensor: &Tensor) -> f64 {
    largest_row(tensor, |x, _| x * x).sqrt()
}

impl Case {
    fn garbage_product(&self, query_sum: f64) -> f64 {
        if let Some(Garbage::Finite { key, .. }) = self.garbage { query_sum * f64::from(key.abs()) } else { 0.0 }
    }

    pub fn reach(&self) -> Reach {
        let query_sum = largest_row(&self.q, |x, _| x.abs());
        let product = (largest_norm(&self.q) * largest_norm(&self.k)).max(self.garbage_product(query_sum));
        Reach { product, score: product * self.effective_scale().abs(), query_sum }
    }

    /// Says which intermediate could overflow the case's dtype, if any can.
    pub fn overflow(&self) -> Option<&'static str> {
        self.overflow_if(false)
    }

    /// A fused forward pass keeps its products and sums in f32. It may still add a mask in the input dtype.
    pub fn overflow_if(&self, is_fused: bool) -> Option<&'static str> {
        let (of_inputs, scale) = (self.out_dtype().ceiling(), self.effective_scale().abs());
        let is_fused = is_fused && self.d_out.is_none();
        let ceiling = if is_fused { Dtype::F32.ceiling() } else { of_inputs };
        if let Some(d_out) = &self.d_out {
            let v = self.v.largest().max(self.garbage.map_or(0.0, |garbage| garbage.value().abs()));
            let chain = scale.max(1.0) * self.softcap.unwrap_or(1.0).max(1.0);
            if 2.0 * largest_row(d_out, |x, _| x.abs()) * f64::from(v).max(1.0) * chain > ceiling {
                return Some("the gradient of a score could overflow the dtype");
            }
        }
        let (q, k) = (f64::from(self.q.largest()), f64::from(self.k.largest()));
        // Code that uses exp2 folds log2(e) into the scale.
        let gain = (scale * std::f64::consts::LOG2_E).max(1.0);
        if q.max(k) * gain > ceiling {
            return Some("scaled Q or K could overflow the dtype");
        }
        if f64::from(self.v.largest()) * self.v.dims()[ROW] as f64 > ceiling {
            return Some("the unnormalised sum of V could overflow the dtype");
        }
        if f64::from(self.v.largest()) > of_inputs && self.quantised.is_some() {
            return Some("the output could overflow the dtype");
        }
        if self.rows_of_deep_keys(is_fused).next().is_some() {
            return Some("a row sees only keys whose bias could overflow the dtype");
        }
        // The modifiers may widen the scores' span at both ends.
        let [ceiling, of_inputs] = [ceiling, of_inputs].map(|ceiling| ceiling - 2.0 * self.modifier_reach());
        let crude = q * k.max(self.garbage_product(1.0)) * self.q.dims()[COLUMN] as f64;
        if crude * gain <= of_inputs / 2.0 {
            return None;
        }
        let reach = self.reach();
        if reach.product * gain > ceiling {
            return Some("q.k could overflow the dtype");
        }
        if reach.score <= of_inputs / 2.0 {
            return None;
        }
        // An additive mask hides a key by adding the dtype's minimum, which
        // works only while no hidden score is that far above a visible one.
        let key_spread = largest_row(&self.k, |x, base| (x - base).powi(2)).sqrt();
        let among_keys = 2.0 * scale * largest_norm(&self.q) * key_spread;
        let is_exempt = is_fused && !self.may_hide_keys() && self.bias.is_none();
        let to_garbage = if is_exempt { 0.0 } else { reach.score + scale * self.garbage_product(reach.query_sum) };
        (among_keys.max(to_garbage) > of_inputs).then_some("the scores span more than the dtype's range")
    }
}
