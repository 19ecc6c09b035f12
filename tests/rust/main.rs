//! One binary, so that the library is linked once.

mod formats;
mod generator;
mod kernels;
mod oracle;
mod pinned;
mod scalar;
mod status;

use attnfuzz::limits::{BiasDtypes, Declaration, Keyword, LseBase, Route};

/// Takes everything that a dense case can have, at small sizes.
fn everything() -> Route {
    use Keyword::*;
    let declaration = Declaration {
        keywords: vec![Scale, Causal, QOffset, Window, KvStart, KvEnd, Softcap, Mask, Bias, AlibiSlopes, Sinks, DOut],
        q_lens: Some("1-150".parse().unwrap()),
        kv_lens: Some("1-600".parse().unwrap()),
        gqa: true,
        nan_padding: true,
        bias_dtypes: BiasDtypes::Any,
        lse: Some(LseBase::Natural),
        ..Declaration::default()
    };
    declaration.route("everything").unwrap()
}
