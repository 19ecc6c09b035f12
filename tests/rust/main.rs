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

/// Between them, they take every option of serving.
fn serving() -> Vec<Route> {
    let declarations = [
        r#"keywords = ["scale", "causal_per_sequence", "q_offset", "window", "chunk", "spans", "kv_start", "kv_end", "k_descale", "v_descale"]
           kv_dtypes = ["e4m3", "e5m2", "int8"]
           descales = "head"
           parameters = { splits = [1, 4] }"#,
        r#"keywords = ["scale", "causal", "chunk", "spans", "mask", "sinks", "bias", "k_descale", "v_descale"]
           align = "top-left"
           kv_dtypes = ["e5m2"]
           dtypes = ["f16"]
           strides = "aligned""#,
        r#"keywords = ["causal", "window", "chunk", "spans", "cu_seqlens_q", "kv_end", "block_table", "k_descale", "v_descale"]
           align = "bottom-right"
           kv_dtypes = ["int8", "e4m3"]
           descales = "token"
           nan_padding = true
           compiles_for = ["dtype", "causal", "window"]"#,
        r#"keywords = ["scale", "causal", "kv_indices", "kv_end", "block_table", "sinks", "q_descale", "k_descale", "v_descale"]
           align = "bottom-right"
           dtypes = ["f16"]
           kv_dtypes = ["e4m3", "e5m2"]
           descales = "head"
           shared_kv = true
           nan_pages = true
           strides = "aligned""#,
        r#"keywords = ["causal", "cu_seqlens_q", "cu_seqlens_k", "q_end", "kv_end", "kv_indices", "out"]
           graph_padding = true
           nan_padding = true
           shared_kv = true
           values = "ordinary"
           head_dims = "8-128/8"
           value_dims = [16, 64]"#,
        r#"keywords = ["scale", "cu_seqlens_q", "cu_seqlens_k", "q_descale", "k_descale", "v_descale", "out"]
           graph_padding = true
           kv_dtypes = ["int8", "e5m2"]
           descales = "token""#,
    ];
    let parse = |text: &str| toml::from_str::<Declaration>(&format!("gqa = true\n{text}")).unwrap();
    declarations.map(|text| parse(text).route("serving").unwrap()).into()
}
