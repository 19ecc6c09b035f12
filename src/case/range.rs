//! How large a case's intermediates can get.
//!
//! A case that overflows a format which correct code may use has no right
//! answer to hold anyone to. Such cases are never drawn and never judged.

use super::{COLUMN, Case, Dtype, Garbage, ROW, Tensor};

/// f16 ends at 65,504; the rest is room for rounding on the way there.
pub const F16_CEILING: f64 = 64_000.0;
const WIDE_CEILING: f64 = 1e36;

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
    let row_sum = |row: &[f32]| {
        let mut lanes = [0.0; 8];
        for (values, firsts) in row.chunks(8).zip(first.chunks(8)) {
            for ((lane, &x), &base) in lanes.iter_mut().zip(values).zip(firsts) {
                *lane += term(x.into(), base.into());
            }
        }
        lanes.iter().sum::<f64>()
    };
    tensor.values().chunks(width).map(row_sum).fold(0.0, f64::max)
}

fn largest_norm(tensor: &Tensor) -> f64 {
    largest_row(tensor, |x, _| x * x).sqrt()
}

impl Case {
    fn garbage_product(&self, query_sum: f64) -> f64 {
        match self.garbage {
            Some(Garbage::Finite { key, .. }) => query_sum * f64::from(key.abs()),
            _ => 0.0,
        }
    }

    pub fn reach(&self) -> Reach {
        let query_sum = largest_row(&self.q, |x, _| x.abs());
        let product = (largest_norm(&self.q) * largest_norm(&self.k)).max(self.garbage_product(query_sum));
        Reach { product, score: product * self.effective_scale().abs(), query_sum }
    }

    /// Says which intermediate could overflow the case's dtype, if any can.
    pub fn overflow(&self) -> Option<&'static str> {
        let ceiling = if self.dtype() == Dtype::F16 { F16_CEILING } else { WIDE_CEILING };
        let scale = self.effective_scale().abs();
        let (q, k) = (f64::from(self.q.largest()), f64::from(self.k.largest()));
        if q.max(k) * scale.max(1.0) > ceiling {
            return Some("scaled Q or K could overflow the dtype");
        }
        if f64::from(self.v.largest()) * self.v.dims()[ROW] as f64 > ceiling {
            return Some("the unnormalised sum of V could overflow the dtype");
        }
        let crude = q * k.max(self.garbage_product(1.0)) * self.q.dims()[COLUMN] as f64;
        if crude * scale.max(1.0) <= ceiling / 2.0 {
            return None;
        }
        let reach = self.reach();
        if reach.product.max(reach.score) > ceiling {
            return Some("q.k could overflow the dtype");
        }
        if reach.score <= ceiling / 2.0 {
            return None;
        }
        // An additive mask hides a key by adding the dtype's minimum, which
        // works only while no hidden score is that far above a visible one.
        let key_spread = largest_row(&self.k, |x, base| (x - base).powi(2)).sqrt();
        let among_keys = 2.0 * scale * largest_norm(&self.q) * key_spread;
        let to_garbage = reach.score + scale * self.garbage_product(reach.query_sum);
        (among_keys.max(to_garbage) > ceiling).then_some("the scores span more than the dtype's range")
    }
}
