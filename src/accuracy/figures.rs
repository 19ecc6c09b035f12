//! The size of a result's error, and how sure that figure is.

use itertools::Itertools;
use serde::Serialize;

/// Of the normal distribution, for intervals that hold the truth 99 times in 100.
const QUANTILE: f64 = 2.5758;

/// The errors of one sample, such as a case. Each is relative to the root mean square of the exact values.
#[derive(Clone, Copy, Debug, Default)]
pub struct Errors {
    rms: f64,
    worst: f64,
    /// The share by which the result is too large: negative if it leans toward zero.
    bias: f64,
    /// The share of its values that are those of the result it is compared with.
    same: f64,
}

impl Errors {
    pub fn of_both(exact: &[f64], results: [&[f32]; 2]) -> [Errors; 2] {
        let count = exact.len() as f64;
        let size = exact.iter().map(|x| x * x).sum::<f64>().max(f64::MIN_POSITIVE);
        let same = results[0].iter().zip(results[1]).filter(|(a, b)| a.to_bits() == b.to_bits()).count() as f64 / count;
        results.map(|result| {
            let (mut squares, mut worst, mut along) = (0.0, 0f64, 0.0);
            for (right, &got) in exact.iter().zip(result) {
                let error = f64::from(got) - right;
                (squares, worst, along) = (squares + error * error, worst.max(error.abs()), along + error * right);
            }
            // An exact result still needs a logarithm.
            let [rms, worst] = [(squares / size).sqrt(), worst / (size / count).sqrt()].map(|it| it.max(1e-18));
            Errors { rms, worst, bias: along / size, same }
        })
    }
}

/// A mean, with its 99% confidence interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

/// Student's t, by its series in the degrees of freedom. From five of them on it is within 1%.
fn t_quantile(freedom: f64) -> f64 {
    let z = QUANTILE;
    let terms = [
        (z.powi(3) + z) / 4.0,
        (5.0 * z.powi(5) + 16.0 * z.powi(3) + 3.0 * z) / 96.0,
        (3.0 * z.powi(7) + 19.0 * z.powi(5) + 17.0 * z.powi(3) - 15.0 * z) / 384.0,
    ];
    z + terms.iter().rev().fold(0.0, |sum, term| (sum + term) / freedom)
}

impl Estimate {
    fn of(samples: impl Iterator<Item = f64>) -> Estimate {
        let samples = samples.collect_vec();
        let (count, freedom) = (samples.len() as f64, samples.len() as f64 - 1.0);
        let value = samples.iter().sum::<f64>() / count;
        let variance = samples.iter().map(|sample| (sample - value).powi(2)).sum::<f64>() / freedom;
        let reach = t_quantile(freedom) * (variance / count).sqrt();
        Estimate { value, low: value - reach, high: value + reach }
    }

    /// The geometric mean, for sizes and their ratios.
    fn of_positive(samples: impl Iterator<Item = f64>) -> Estimate {
        let Estimate { value, low, high } = Estimate::of(samples.map(f64::ln));
        Estimate { value: value.exp(), low: low.exp(), high: high.exp() }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figures {
    pub rms: Estimate,
    /// Of a typical sample.
    pub worst: Estimate,
    pub bias: Estimate,
}

impl Figures {
    pub fn of(samples: &[Errors]) -> Figures {
        Figures {
            rms: Estimate::of_positive(samples.iter().map(|it| it.rms)),
            worst: Estimate::of_positive(samples.iter().map(|it| it.worst)),
            bias: Estimate::of(samples.iter().map(|it| it.bias)),
        }
    }
}

/// The second of two results beside the first.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ratio {
    pub rms_ratio: Estimate,
    /// How much more biased it is, as a share of the first one's RMS error.
    pub added_bias: Estimate,
    /// The share of values with the same bits.
    pub same_bits: f64,
}

impl Ratio {
    pub fn of(pairs: &[[Errors; 2]]) -> Ratio {
        let sign = |side: usize| pairs.iter().map(|pair| pair[side].bias).sum::<f64>().signum();
        let [of_old, of_new] = [sign(0), sign(1)];
        Ratio {
            rms_ratio: Estimate::of_positive(pairs.iter().map(|[old, new]| new.rms / old.rms)),
            added_bias: Estimate::of(pairs.iter().map(|[old, new]| (of_new * new.bias - of_old * old.bias) / old.rms)),
            same_bits: pairs.iter().map(|[old, _]| old.same).sum::<f64>() / pairs.len() as f64,
        }
    }

    /// Whether the second is less accurate beyond both chance and a margin. A bias adds up through a model's layers
    /// where noise cancels, so it has the margin to itself, once the error has grown at all.
    pub fn is_beyond(&self, margin: f64) -> bool {
        self.rms_ratio.low > 1.0 + margin || (self.rms_ratio.low > 1.0 && self.added_bias.low > margin)
    }
}

#[test]
fn the_quantiles_are_students() {
    for (freedom, tabled) in [(5.0, 4.032), (11.0, 3.106), (30.0, 2.750)] {
        assert!((t_quantile(freedom) / tabled - 1.0).abs() < 0.01);
    }
}
