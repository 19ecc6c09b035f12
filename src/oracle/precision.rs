//! What a back end may round.

use crate::case::{Case, Dtype};
use serde::{Deserialize, Serialize};

/// A named set of allowed roundings. `docs/bound.md` derives each term.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Precision {
    /// Everything in f32; only the output is rounded to the input dtype.
    #[strum(serialize = "f32-throughout")]
    F32Throughout,
    /// A fused kernel: scores and sums in f32, weights rounded to the input dtype.
    #[strum(serialize = "f32-scores")]
    F32Scores,
    /// Eager code: any intermediate may be rounded to the input dtype, but sums are kept in f32.
    #[default]
    Default,
    /// Weights are exp(score - logsumexp), with the log-sum-exp rounded to the input dtype.
    RoundedLse,
    /// Running sums are kept in the input dtype, or in bf16 for f32 inputs.
    NarrowSums,
    /// f32 operands are cut to 10 fraction bits before they are multiplied.
    #[strum(serialize = "tf32")]
    Tf32,
    /// Computes in bf16, whatever the inputs are.
    #[strum(serialize = "bf16-compute")]
    Bf16Compute,
    /// A fused kernel that rounds its weights to the fp8 of its cache before it multiplies V by them.
    #[strum(serialize = "fp8-weights")]
    Fp8Weights,
    /// Narrow sums, and against an int8 cache the queries are rounded to int8 too, as llama.cpp does.
    #[strum(serialize = "int8-queries")]
    Int8Queries,
}

/// The relative error that one model allows at each step, for one dtype.
#[derive(Clone, Copy, Debug)]
pub struct Roundings {
    /// Of each product `q * k`, from rounding its operands.
    pub product: f64,
    /// The absolute error of each element of a query, where its largest is 1.
    pub query: f64,
    /// Of one rounding of a score.
    pub score: f64,
    /// Of the tanh in a softcap.
    pub tanh: f64,
    /// Of exp, and of its argument.
    pub exp: f64,
    /// Of an exp made from a short polynomial.
    pub polynomial: f64,
    /// Of a log-sum-exp that weights or partial outputs are normalised by.
    pub lse: f64,
    /// Of the terms `weight * value`: rounded weights, values and partial outputs.
    pub terms: f64,
    /// Of a weight that is rounded to fp8, and its absolute error near zero, where the row's largest weight is 1.
    pub weight: f64,
    pub weight_underflow: f64,
    /// Of each addition to the sum of the weights and to the output.
    pub addition: f64,
    /// Of the whole row: the rounded denominator and the rounded output.
    pub row: f64,
    /// The part of that which an epsilon in the denominator makes.
    pub epsilon: f64,
    /// The absolute error of an intermediate near zero, and of the output.
    pub underflow: f64,
    pub output_underflow: f64,
    /// A gradient may flow through the maximum that the softmax subtracts, as in eager autograd.
    pub through_maximum: bool,
}

/// A model, with what a back end does on purpose beside it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arithmetic {
    pub precision: Precision,
    /// Added to the softmax's denominator.
    pub epsilon: f64,
    /// The largest weight is 1 over this, so that sums overflow later.
    pub headroom: Option<u16>,
}

impl From<Precision> for Arithmetic {
    fn from(precision: Precision) -> Arithmetic {
        Arithmetic { precision, ..Arithmetic::default() }
    }
}

impl Arithmetic {
    pub fn roundings_in(self, case: &Case) -> Roundings {
        let (own, headroom) = (self.precision.roundings_in(case), f64::from(self.headroom.unwrap_or(1)));
        // The denominator is at least the largest weight.
        let epsilon = self.epsilon * headroom;
        Roundings {
            epsilon,
            row: own.row + epsilon,
            polynomial: own.polynomial + (own.exp + 2.0 * Precision::F32_STEP) * headroom.ln(),
            underflow: own.underflow * headroom,
            output_underflow: own.output_underflow * headroom,
            ..own
        }
    }
}

impl Precision {
    /// The models that correct code is expected to meet, tightest first.
    pub const USUAL: [Precision; 3] = [Precision::F32Throughout, Precision::F32Scores, Precision::Default];
    /// Arithmetic that a back end has to declare.
    pub const WIDE: [Precision; 5] =
        [Precision::Tf32, Precision::RoundedLse, Precision::Bf16Compute, Precision::Fp8Weights, Precision::NarrowSums];

    /// One f32 step, doubled because tensor cores truncate.
    pub const F32_STEP: f64 = f32::EPSILON as f64;

    /// The tensor cores for fp8 cut each term of a sum to 13 fraction bits.
    const FP8_SUM_STEP: f64 = 1.0 / 8192.0;

    /// Whether it keeps every product and sum in f32.
    pub fn is_fused(self) -> bool {
        matches!(self, Precision::F32Throughout | Precision::F32Scores | Precision::Fp8Weights)
    }

    pub fn tightest_first() -> impl Iterator<Item = Precision> {
        Precision::USUAL.into_iter().chain(Precision::WIDE)
    }

    /// The usual models that are tighter than this one, and then itself.
    pub fn and_tighter(self) -> impl Iterator<Item = Precision> {
        Precision::USUAL.into_iter().take_while(move |&model| model != self).chain([self])
    }

    pub fn looser(self, other: Option<Precision>) -> Precision {
        other.filter(|&other| self.wider().any(|model| model == other)).unwrap_or(self)
    }

    pub fn wider(self) -> impl Iterator<Item = Precision> {
        Precision::tightest_first().skip_while(move |&model| model != self).skip(1)
    }

    /// For one case, whose cache may have to be dequantised first.
    pub fn roundings_in(self, case: &Case) -> Roundings {
        let (own, single) = (self.roundings(case.out_dtype()), Dtype::F32.unit_roundoff());
        let Some(descales) = case.descales() else { return own };
        let stored = if self == Precision::F32Throughout { single } else { case.out_dtype().unit_roundoff() };
        // A descale may go into the weights or the queries, which then underflow that much sooner.
        let least = descales.iter().flat_map(|descale| descale.values()).fold(1.0, |least, &x| x.min(least));
        let (dequantised, underflow) = (stored + 2.0 * single, own.underflow / f64::from(least));
        let product = own.product + dequantised * if case.has_coded_queries() { 2.0 } else { 1.0 };
        let fp8 = case.quantised.filter(|_| self == Precision::Fp8Weights).and_then(|cache| cache.dtype.roundoff());
        let (weight, weight_underflow) = fp8.unwrap_or_default();
        let product = product + fp8.map_or(0.0, |_| case.shape().head_dim as f64 * Self::FP8_SUM_STEP);
        let query = if self == Precision::Int8Queries { 1.0 / 254.0 } else { 0.0 };
        Roundings { product, query, terms: own.terms + dequantised, underflow, weight, weight_underflow, ..own }
    }

    pub fn roundings(self, dtype: Dtype) -> Roundings {
        let (u, single) = (dtype.unit_roundoff(), Dtype::F32.unit_roundoff());
        let if_half = |error: f64| if dtype == Dtype::F32 { 0.0 } else { error };
        let default = || Precision::Default.roundings(dtype);
        match self {
            Precision::F32Throughout => Roundings {
                product: 2.0 * single,
                query: 0.0,
                score: single,
                tanh: 0.0,
                exp: single,
                polynomial: 0.0,
                lse: 0.0,
                terms: single,
                weight: 0.0,
                weight_underflow: 0.0,
                addition: Self::F32_STEP,
                row: u + single,
                underflow: Dtype::F32.underflow_step(),
                epsilon: 0.0,
                output_underflow: dtype.underflow_step(),
                through_maximum: false,
            },
            Precision::F32Scores | Precision::Fp8Weights => Roundings {
                tanh: if_half(1.0 / 2048.0),
                polynomial: if_half(9e-5),
                lse: Self::F32_STEP,
                terms: u + if_half(u),
                row: u + single + if_half(u),
                underflow: dtype.underflow_step(),
                ..Precision::F32Throughout.roundings(dtype)
            },
            Precision::Default => {
                let fused = Precision::F32Scores.roundings(dtype);
                Roundings { product: 2.0 * u, score: u, exp: u, row: fused.row + u, through_maximum: true, ..fused }
            }
            Precision::RoundedLse => Roundings { lse: 2.0 * u, ..default() },
            Precision::NarrowSums if dtype == Dtype::F32 => Precision::NarrowSums.roundings(Dtype::Bf16),
            Precision::NarrowSums => Roundings { addition: u, ..default() },
            Precision::Int8Queries => Precision::NarrowSums.roundings(dtype),
            Precision::Tf32 if dtype != Dtype::F32 => default(),
            Precision::Tf32 => Roundings { product: 1.0 / 512.0, terms: 1.0 / 512.0, ..default() },
            Precision::Bf16Compute => {
                let (bf16, step) = (Precision::Default.roundings(Dtype::Bf16), Dtype::Bf16.unit_roundoff());
                let (product, terms) = (bf16.product + 2.0 * step, bf16.terms + step);
                Roundings {
                    product,
                    terms,
                    underflow: dtype.underflow_step(),
                    output_underflow: dtype.underflow_step(),
                    ..bf16
                }
            }
        }
    }

    /// Completes "the back end ...".
    pub fn meaning(self) -> &'static str {
        match self {
            Precision::F32Throughout => "computes in f32 and rounds only its output",
            Precision::F32Scores => "keeps scores in f32 and rounds the weights to the input dtype",
            Precision::Default => "rounds scores and weights to the input dtype",
            Precision::RoundedLse => "normalises by a log-sum-exp rounded to the input dtype",
            Precision::NarrowSums => "keeps its running sums in a 16-bit format",
            Precision::Tf32 => "multiplies with about 10 fraction bits, as TF32 and f16 do",
            Precision::Bf16Compute => "computes with about 7 fraction bits, as bf16 does",
            Precision::Fp8Weights => "rounds its weights to fp8",
            Precision::Int8Queries => "rounds its queries to int8, and keeps its running sums in a 16-bit format",
        }
    }
}
