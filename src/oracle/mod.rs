//! Attention in float64, and how far from it correct arithmetic can land.
//!
//! [`Reference`] is computed for every row with blocked matrix products.
//! [`RowBound`] is the full bound, which costs more, so the judge asks for it
//! only where the reference's cheap lower limit does not settle the matter.
//! Nothing here shares arithmetic with a back end, and padding is never read.

mod bound;
mod emulation;
mod gradients;
mod math;
mod paired;
mod precision;
mod products;
mod reference;
mod scores;

pub use bound::{RowBound, exact_row};
pub use emulation::Emulation;
pub use gradients::{Backward, Gradient, Gradients, Omission};
pub use precision::{Arithmetic, Precision, Roundings};
pub use reference::Reference;
