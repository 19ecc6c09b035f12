//! The ways to misread a descale.

use super::terms::*;
use DescaleRule::*;
use itertools::Itertools;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Of {
    K,
    V,
    /// K and V.
    Both,
    Q,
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
    let of_each = all.flat_map(|rule| [Of::K, Of::V, Of::Both, Of::Q].map(rule));
    Rank::OfAnAddend.of(of_each.chain([DescaleAfterSoftcap]))
}

impl Of {
    /// `sentence` has `{}` for the descale's name. `used` is given that descale and the other tensor's.
    fn misread(self, sentence: &str, used: fn(&Tensor, &Tensor) -> Tensor) -> Entry {
        let name = ["K's descale", "V's descale", "Each descale of the cache", "Q's descale"][self as usize];
        Entry::changing(Cause::Descale, sentence.replace("{}", name), move |case| {
            let [of_k, of_v] = case.descales()?;
            let rescaled = |values: &Tensor, own: &Tensor, other: &Tensor| {
                values.with_descale(&used(own, other).with_descale(own, |used, own| used / own), |x, ratio| x * ratio)
            };
            if self == Of::Q {
                let own = case.q_descale.as_ref()?;
                return Some(Case { q: rescaled(&case.q, own, own), ..case.clone() });
            }
            let k = if self == Of::V { case.k.clone() } else { rescaled(&case.k, of_k, of_v) };
            let v = if self == Of::K { case.v.clone() } else { rescaled(&case.v, of_v, of_k) };
            Some(Case { k, v, ..case.clone() })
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
            // d * cap * tanh(score / d / cap) is the usual form with a cap of d * cap, which all keys must share.
            DescaleAfterSoftcap => Entry::changing(Cause::Descale, LATE, |case| {
                let descale = case.k_descale.as_ref()?.values().iter().all_equal_value().ok()?;
                Some(Case { softcap: Some(case.softcap? * f64::from(*descale)), ..case.clone() })
            }),
        }
    }
}
