//! The options of attention, each with one home.
//!
//! A file of `homes/` says all there is to do with its option: how it is drawn, admitted, removed, lowered, shown and
//! diagnosed. It does so in the structs of `definition.rs`, which have no defaults, so a part that is left out does not
//! compile. `register.rs` names the homes, and the other files go through them all and know no option by name.
//!
//! What an option *means* is not here. That arithmetic stays explicit, in `case` and `oracle`.

mod admit;
mod definition;
mod edit;
mod feature;
mod homes;
mod register;
mod rule;
mod tensors;
mod validate;

pub use definition::{Complexity, Draw, Form, Pass, Stage, keywords, lowered};
pub use feature::Role;
pub use homes::padding::PaddingRule;
pub use homes::scale::ScaleRule;
pub use register::{Cause, Feature, Input, OPTIONS, Parameter, Rule};
pub use rule::{Effect, Fitting, SequenceRange, Told};
pub use tensors::{Along, Holds, Placement};
