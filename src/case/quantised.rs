//! A cache of 8-bit codes. A value is a code times its descale.
//!
//! K and V hold those products, in f32, so the oracle reads them like any others and quantising loses nothing.

use super::{Case, Dims, Dtype, Garbage, Shape, Tensor, power_of_two};
use half::f16;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Code {
    /// With no infinity, as CUDA has it.
    E4m3,
    E5m2,
    Int8,
}

/// What has a descale of its own. The coarsest is first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Descales {
    #[default]
    Tensor,
    /// Of each sequence.
    Head,
    /// In each head.
    Token,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quantised {
    pub dtype: Code,
    pub descales: Descales,
    /// If Q is codes too, this is the dtype of the output.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Dtype>,
}

/// e4m3 is f16 with its exponent lowered by this factor, and its lowest seven bits cut off.
const E4M3_IN_F16: f32 = 256.0;

impl Code {
    pub const ALL: [Code; 3] = [Code::E4m3, Code::E5m2, Code::Int8];

    pub fn largest(self) -> f32 {
        [448.0, 57_344.0, 127.0][self as usize]
    }

    /// The largest relative error of a rounding to fp8, and the largest absolute one near zero.
    pub fn roundoff(self) -> Option<(f64, f64)> {
        match self {
            Code::E4m3 => Some((1.0 / 16.0, 1.0 / 1024.0)),
            Code::E5m2 => Some((1.0 / 8.0, 1.0 / 131_072.0)),
            Code::Int8 => None,
        }
    }

    /// The nearest code. Larger values saturate.
    pub fn round(self, x: f32) -> f32 {
        let x = x.clamp(-self.largest() - f32::from(self == Code::Int8), self.largest());
        let step = match self {
            Code::E4m3 => power_of_two(x.abs()).max(1.0 / 64.0) / 8.0,
            Code::E5m2 => power_of_two(x.abs()).max(1.0 / 16_384.0) / 4.0,
            Code::Int8 => return x.round_ties_even() + 0.0,
        };
        (x / step).round_ties_even() * step
    }

    /// Of a code, or of NaN. int8 has none, and gives its lowest value in its place.
    pub fn byte(self, code: f32) -> u8 {
        match self {
            Code::E4m3 if code.is_nan() => 0x7f,
            Code::E4m3 => {
                let bits = f16::from_f32(code / E4M3_IN_F16).to_bits();
                (bits >> 8 & 0x80 | bits >> 7 & 0x7f) as u8
            }
            Code::E5m2 => (f16::from_f32(code).to_bits() >> 8) as u8,
            Code::Int8 => (if code.is_nan() { i8::MIN } else { code as i8 }) as u8,
        }
    }

    pub fn value(self, byte: u8) -> f32 {
        let (sign, rest) = (u16::from(byte & 0x80) << 8, u16::from(byte & 0x7f));
        match self {
            Code::E4m3 if rest == 0x7f => f32::NAN,
            Code::E4m3 => f16::from_bits(sign | rest << 7).to_f32() * E4M3_IN_F16,
            Code::E5m2 => f16::from_bits(sign | rest << 8).to_f32(),
            Code::Int8 => (byte as i8).into(),
        }
    }
}

impl Descales {
    pub fn dims(self, shape: Shape) -> Dims {
        match self {
            Descales::Tensor => [1; 4],
            Descales::Head => [shape.batch, shape.kv_heads, 1, 1],
            Descales::Token => [shape.batch, shape.kv_heads, shape.kv_len, 1],
        }
    }

    pub fn query_dims(self, shape: Shape) -> Dims {
        self.dims(Shape { kv_heads: shape.q_heads, kv_len: shape.q_len, ..shape })
    }
}

impl Tensor {
    /// In f32, with each value combined with the descale of its row.
    pub fn with_descale(&self, descale: &Tensor, combine: impl Fn(f32, f32) -> f32) -> Tensor {
        let ([batch, heads, rows, _], mut values) = (self.dims(), Vec::with_capacity(self.values().len()));
        for index @ [b, h, row, _] in super::indices([batch, heads, rows, 1]) {
            let descale = descale.broadcast_at(index);
            values.extend(self.row(b, h, row).iter().map(|&x| combine(x, descale)));
        }
        Tensor::exact(self.dims(), Dtype::F32, values).stored_as(self.storage)
    }
}

impl Case {
    /// Those of K and of V.
    pub fn descales(&self) -> Option<[&Tensor; 2]> {
        self.k_descale.as_ref().zip(self.v_descale.as_ref()).map(Into::into)
    }

    pub fn has_coded_queries(&self) -> bool {
        self.quantised.is_some_and(|own| own.output.is_some())
    }

    /// With `change(code, descale)` in place of each value that has a code, and of the garbage around them.
    /// The garbage goes with the largest descale, so that no head makes more of it than was drawn.
    fn recoded(&self, change: fn(f32, f32) -> f32) -> Case {
        let (Some(Quantised { dtype, .. }), Some([of_k, of_v])) = (self.quantised, self.descales()) else {
            return self.clone();
        };
        let recode = |x: f32, descale: f32| change(dtype.round(x / descale), descale);
        self.with(|case| {
            (case.k, case.v) = (self.k.with_descale(of_k, recode), self.v.with_descale(of_v, recode));
            if let Some(of_q) = &self.q_descale {
                case.q = self.q.with_descale(of_q, recode);
            }
            if let Some(Garbage::Finite { key, value }) = &mut case.garbage {
                (*key, *value) = (recode(*key, of_k.largest()), recode(*value, of_v.largest()));
            }
        })
    }

    /// With each value of a quantised cache moved to the nearest that a code gives.
    pub fn requantised(&self) -> Case {
        self.recoded(|code, descale| code * descale)
    }

    /// With the codes in place of the values, as they are stored.
    pub fn as_codes(&self) -> Case {
        self.recoded(|code, _| code)
    }
}

#[test]
fn every_code_is_its_own_nearest_and_has_its_byte() {
    for (code, byte) in itertools::iproduct!(Code::ALL, 0..=255).filter(|(code, byte)| code.value(*byte).is_finite()) {
        assert_eq!(code.byte(code.round(code.value(byte))), byte, "{code}");
    }
    assert_eq!([0x01, 0x38, 0x7e].map(|byte| Code::E4m3.value(byte)), [1.0 / 512.0, 1.0, 448.0]);
    assert_eq!([17.0, 19.0, 1e9, f32::NEG_INFINITY].map(|x| Code::E4m3.round(x)), [16.0, 20.0, 448.0, -448.0]);
}
