//! The ways in which a back end may have misread a case.

use super::Cause;
use crate::case::{LseBase, Precision};
use crate::oracle::Omission;
use serde::{Deserialize, Serialize};

/// A number that can be fitted to each output when no fixed rule explains them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Parameter {
    LeftWindow,
    RightWindow,
    Offset,
    KvStart,
    KvEnd,
    Heads,
    Scale,
    Softcap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Modifier {
    Bias,
    Alibi,
    Sinks,
}

/// The column that a distance is counted from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    OwnRow,
    FirstRow,
    FirstKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Edge {
    WindowLeft,
    WindowRight,
    Diagonal,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    ScaleIs(f64),
    ScaleDefault,
    ScaleUnsigned,
    ScaleTwice,
    ScaleOnTopOfDefault,
    ScaleInverted,
    ScaleOverHeadDim,
    ScaleOfValueDim,
    ScaleTimes(f64),
    SoftcapIgnored,
    SoftcapBeforeScale,
    SoftcapNotDivided,
    SoftcapNotMultiplied,
    /// Each side is this much wider.
    WindowMoved {
        left: i64,
        right: i64,
    },
    WindowDropped {
        left: bool,
        right: bool,
    },
    WindowSwapped,
    WindowWithoutOffset,
    /// Whole tiles of this many keys are skipped, but the one that holds the edge is not masked.
    UnmaskedTile(Edge, usize),
    CausalIgnored,
    CausalForced,
    CausalWithoutDiagonal,
    CausalSeesNextKey,
    OffsetTopLeft,
    OffsetBottomRight,
    OffsetFromBufferEnd,
    OffsetMoved(i64),
    OffsetOfFirst,
    OffsetClamped,
    OffsetNegated,
    PaddingIgnored {
        start: bool,
        end: bool,
    },
    /// Every slot past `kv_end` is seen, whatever causality says.
    UnusedSlotsSeen,
    PaddingMoved {
        start: i64,
        end: i64,
    },
    PaddingOfFirst,
    /// `kv_end` is rounded up to a multiple, with zeros past the end of the buffer. 0 stands for the page size.
    PaddedToTile(usize),
    MaskIgnored,
    MaskInverted,
    MaskOfFirstSequence,
    MaskOfFirstRow,
    MaskTransposed,
    HeadsInterleaved,
    HeadsAllFirst,
    Ignored(Modifier),
    Negated(Modifier),
    /// It is multiplied by the scale, as if it had been added to the unscaled product.
    Scaled(Modifier),
    /// It was left in natural units where the scores are in those of exp2.
    WithoutLog2E(Modifier),
    OfFirstHead(Modifier),
    BiasOfFirstSequence,
    /// The slope times a distance that keeps its sign. In a plain causal softmax that does no harm.
    AlibiSigned(Origin),
    LseIn(LseBase),
    Omitted(Omission),
    /// The whole tensor is this many times what it should be.
    Gain(f64),
    GradientScaledTwice,
    HeadsAveraged,
    Fitted(Parameter),
    Precision(Precision),
}

impl Rule {
    /// The fixed rules. Where two explain the same outputs, the earlier is the likelier.
    pub fn fixed() -> Vec<Rule> {
        use Rule::*;
        let sides = [(-1, 0), (0, -1), (-1, -1), (1, 0), (0, 1), (1, 1)];
        let either = [(true, true), (true, false), (false, true)];
        let mut rules = vec![LseIn(LseBase::Two), LseIn(LseBase::Natural)];
        rules.extend(
            [Omission::Scale, Omission::SoftcapSlope, Omission::RowSum, Omission::LaterHeads, Omission::EarlierHeads]
                .map(Omitted),
        );
        rules.extend([GradientScaledTwice, HeadsAveraged]);
        for modifier in [Modifier::Bias, Modifier::Alibi, Modifier::Sinks] {
            rules.extend([Ignored, Negated, Scaled, WithoutLog2E, OfFirstHead].map(|rule| rule(modifier)));
        }
        rules.extend([Origin::OwnRow, Origin::FirstRow, Origin::FirstKey].map(AlibiSigned));
        rules.extend([
            BiasOfFirstSequence,
            ScaleDefault,
            ScaleIs(1.0),
            ScaleUnsigned,
            ScaleTwice,
            ScaleOnTopOfDefault,
            ScaleInverted,
            ScaleOverHeadDim,
            ScaleOfValueDim,
        ]);
        rules.extend([ScaleTimes(std::f64::consts::LN_2), ScaleTimes(std::f64::consts::LOG2_E), ScaleTimes(-1.0)]);
        rules.extend([
            SoftcapIgnored,
            SoftcapBeforeScale,
            SoftcapNotDivided,
            SoftcapNotMultiplied,
            HeadsInterleaved,
            HeadsAllFirst,
        ]);
        rules.extend(sides.map(|(left, right)| WindowMoved { left, right }));
        rules.extend(either.map(|(left, right)| WindowDropped { left, right }));
        rules.extend(either.map(|(start, end)| PaddingIgnored { start, end }));
        rules.extend([
            UnusedSlotsSeen,
            CausalIgnored,
            OffsetTopLeft,
            OffsetBottomRight,
            OffsetFromBufferEnd,
            CausalWithoutDiagonal,
        ]);
        rules.extend([
            OffsetMoved(1),
            OffsetMoved(-1),
            CausalSeesNextKey,
            OffsetOfFirst,
            OffsetClamped,
            OffsetNegated,
            CausalForced,
        ]);
        rules.extend([WindowSwapped, WindowWithoutOffset, PaddingOfFirst]);
        rules.extend([(0, 1), (0, -1), (1, 0), (-1, 0)].map(|(start, end)| PaddingMoved { start, end }));
        rules.extend([0, 8, 16, 32, 64, 128, 256, 512].map(PaddedToTile));
        for edge in [Edge::WindowLeft, Edge::WindowRight, Edge::Diagonal] {
            rules.extend([16, 32, 64, 128].map(|tile| UnmaskedTile(edge, tile)));
        }
        rules.extend([MaskIgnored, MaskInverted, MaskOfFirstSequence, MaskOfFirstRow, MaskTransposed]);
        rules
    }

    pub fn cause(&self) -> Cause {
        use Rule::*;
        match self {
            ScaleIs(_)
            | ScaleDefault
            | ScaleUnsigned
            | ScaleTwice
            | ScaleOnTopOfDefault
            | ScaleInverted
            | ScaleOverHeadDim
            | ScaleOfValueDim
            | ScaleTimes(_)
            | Fitted(Parameter::Scale) => Cause::Scale,
            SoftcapIgnored
            | SoftcapBeforeScale
            | SoftcapNotDivided
            | SoftcapNotMultiplied
            | Fitted(Parameter::Softcap) => Cause::Softcap,
            WindowMoved { .. }
            | WindowDropped { .. }
            | WindowSwapped
            | WindowWithoutOffset
            | UnmaskedTile(Edge::WindowLeft | Edge::WindowRight, _)
            | Fitted(Parameter::LeftWindow | Parameter::RightWindow) => Cause::Window,
            CausalIgnored
            | CausalForced
            | CausalWithoutDiagonal
            | CausalSeesNextKey
            | UnmaskedTile(Edge::Diagonal, _) => Cause::Causal,
            OffsetTopLeft
            | OffsetBottomRight
            | OffsetFromBufferEnd
            | OffsetMoved(_)
            | OffsetOfFirst
            | OffsetClamped
            | OffsetNegated
            | Fitted(Parameter::Offset) => Cause::Offset,
            PaddingIgnored { .. }
            | UnusedSlotsSeen
            | PaddingMoved { .. }
            | PaddingOfFirst
            | PaddedToTile(_)
            | Fitted(Parameter::KvStart | Parameter::KvEnd) => Cause::Padding,
            MaskIgnored | MaskInverted | MaskOfFirstSequence | MaskOfFirstRow | MaskTransposed => Cause::Mask,
            HeadsInterleaved | HeadsAllFirst | Fitted(Parameter::Heads) => Cause::Heads,
            Precision(_) => Cause::Precision,
            Ignored(modifier)
            | Negated(modifier)
            | Scaled(modifier)
            | WithoutLog2E(modifier)
            | OfFirstHead(modifier) => [Cause::Bias, Cause::Alibi, Cause::Sinks][*modifier as usize],
            BiasOfFirstSequence => Cause::Bias,
            AlibiSigned(_) => Cause::Alibi,
            LseIn(_) => Cause::Lse,
            Gain(_) => Cause::Gain,
            Omitted(Omission::Scale) | GradientScaledTwice => Cause::Scale,
            Omitted(Omission::SoftcapSlope) => Cause::Softcap,
            Omitted(Omission::LaterHeads | Omission::EarlierHeads) | HeadsAveraged => Cause::Heads,
            Omitted(Omission::RowSum) => Cause::Backward,
        }
    }
}
