//! The ways to misread any tensor that is added to the scores, or that stands beside them.

use super::terms::*;
use AddendRule::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Addend {
    Bias,
    Alibi,
    Sinks,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AddendRule {
    Ignored(Addend),
    Negated(Addend),
    Scaled(Addend),
    WithoutLog2E(Addend),
    OfFirstHead(Addend),
    BiasOfFirstSequence,
}

impl Addend {
    pub fn rules(self) -> Vec<(Rank, Rule)> {
        Rank::OfAnAddend.of([Ignored, Negated, Scaled, WithoutLog2E, OfFirstHead].map(|rule| rule(self)))
    }

    /// `sentence` has `{}` for the addend's name. `used` gives what the back end adds in its place, if anything.
    fn misread(self, sentence: &str, used: fn(&Tensor, &Case) -> Option<Tensor>) -> Entry {
        let (input, cause, name) = match self {
            Addend::Bias => (Input::Bias, Cause::Bias, "The bias"),
            Addend::Alibi => (Input::AlibiSlopes, Cause::Alibi, "ALiBi's slope"),
            Addend::Sinks => (Input::Sinks, Cause::Sinks, "The sink"),
        };
        Entry::changing(cause, sentence.replace("{}", name), move |case| match used(case.tensor(input)?, case) {
            Some(tensor) => Some(case.with(|case| case.set_tensor(input, tensor))),
            None => Some(case.clone().without_tensors(|other| other == input)),
        })
    }
}

impl AddendRule {
    pub fn entry(self) -> Entry {
        const WITHOUT_LOG2_E: &str = "{} lacks a factor of log2(e), as if exp2 stood for exp.";
        match self {
            Ignored(addend) => addend.misread("{} is ignored.", |_, _| None),
            Negated(addend) => addend.misread("{} has the wrong sign.", |own, _| Some(times(own, -1.0))),
            Scaled(addend) => addend.misread("{} is multiplied by the scale, as if it came before it.", |own, case| {
                Some(times(own, case.effective_scale()))
            }),
            WithoutLog2E(addend) => addend.misread(WITHOUT_LOG2_E, |own, _| Some(times(own, std::f64::consts::LN_2))),
            OfFirstHead(addend) => {
                addend.misread("{} of the first head is used for every head.", |own, _| Some(own.first_along(HEAD)))
            }
            BiasOfFirstSequence => {
                Addend::Bias.misread("Every sequence uses the first one's bias.", |own, _| Some(own.first_along(BATCH)))
            }
        }
    }
}

/// In f32, so that the product is not rounded. A hidden key stays hidden.
fn times(tensor: &Tensor, factor: f64) -> Tensor {
    let products = tensor.values().iter().map(|&x| if x.is_finite() { x * factor as f32 } else { f32::NEG_INFINITY });
    Tensor::exact(tensor.dims(), Dtype::F32, products.collect())
}
