//! The built-in kernels under the real NVRTC, and a Rust function as a back end.

use attnfuzz::backend::RustFunction;
use attnfuzz::backend::cuda::{self, BUILT_IN, KernelFile, MUTANT, Params, Target, Toolkit};
use attnfuzz::campaign::{self, Entrant, Plan};
use attnfuzz::case::{Call, Declaration, Dtype};
use attnfuzz::report::Record;

/// PyTorch's wheels bring NVRTC.
fn toolkit() -> Toolkit {
    Toolkit::find(".venv/bin/python".as_ref()).unwrap()
}

#[test]
#[ignore = "needs NVRTC, which scripts/test installs"]
fn the_embedded_ptx_is_what_nvrtc_makes_of_the_sources() {
    let (toolkit, files) = (toolkit(), BUILT_IN.map(|kernel| KernelFile::built_in(kernel.name).unwrap()));
    for (file, dtype) in itertools::iproduct!(&files, Dtype::ALL) {
        let fresh = toolkit.compile(file, dtype, Target::Ptx(Default::default())).unwrap();
        assert!(file.embedded_ptx(dtype) == Some(fresh), "run `cargo run --release --example embed_ptx`");
    }
    assert_eq!(std::fs::read_dir("kernels/ptx").unwrap().count(), files.len() * Dtype::ALL.len());
}

#[test]
#[ignore = "needs NVRTC, which scripts/test installs"]
fn nvrtc_compiles_every_kernel_for_sm_80_and_sm_90() {
    let files = BUILT_IN.map(|kernel| KernelFile::built_in(kernel.name).unwrap());
    let example = KernelFile::read("examples/one_thread_a_row.cu".as_ref()).unwrap();
    let toolkit = toolkit();
    for (file, dtype, architecture) in itertools::iproduct!(files.iter().chain([&example]), Dtype::ALL, [80, 90]) {
        assert!(toolkit.compile(file, dtype, Target::Cubin(architecture)).unwrap().starts_with(b"\x7fELF"));
    }
}

/// Each field's name, offset and size in Rust. A field that is not listed does not compile.
macro_rules! layout {
    ($($field:ident)*) => {{
        let Params { views: _, $($field),* } = Params::default();
        vec![$((stringify!($field), std::mem::offset_of!(Params, $field), size_of_val(&$field))),*]
    }};
}

#[test]
#[ignore = "needs NVRTC, which scripts/test installs"]
fn params_is_laid_out_alike_in_rust_and_in_the_header() {
    let mut fields = layout!(
        plan workspace q_offset kv_start kv_end cu_seqlens_q cu_seqlens_k block_table mask alibi_slopes sinks spans causal_per_sequence kv_indices q_end
        batch q_heads kv_heads q_len kv_len head_dim value_dim causal window_left window_right
        packed_q packed_kv page_size pages_per_sequence scale softcap bias_is_f32 chunk kv_dtype span_count index_count packed_tokens
    );
    let view = size_of_val(&Params::default().views[0]);
    let views = ["q", "k", "v", "out", "bias", "d_out", "dq", "dk", "dv", "lse", "k_descale", "v_descale", "q_descale"]
        .into_iter()
        .enumerate();
    fields.extend(views.map(|(index, name)| (name, index * view, view)));

    let compile = |fields: &[(&str, usize, usize)]| {
        let mut source = std::fs::read_to_string("examples/one_thread_a_row.cu").unwrap();
        source += &format!("static_assert(sizeof(Params) == {}, \"size\");\n", size_of::<Params>());
        for (name, offset, size) in fields {
            let field = format!("((Params*)0)->{name}");
            source += &format!(
                "static_assert(__INTADDR__(&{field}) == {offset} && sizeof({field}) == {size}, \"{name}\");\n"
            );
        }
        let file = tempfile::NamedTempFile::with_suffix(".cu").unwrap();
        std::fs::write(&file, source).unwrap();
        toolkit().compile(&KernelFile::read(file.path()).unwrap(), Dtype::F16, Target::Ptx(Default::default()))
    };
    compile(&fields).unwrap();
    fields[0].1 += 8;
    assert!(format!("{:#}", compile(&fields).unwrap_err()).contains("plan"));
}

#[test]
fn every_adapter_is_listed() {
    let listed: Vec<&str> = attnfuzz::backend::listed().iter().map(|listed| listed.name.as_str()).collect();
    let files = std::fs::read_dir("python/attnfuzz/adapters").unwrap().map(|entry| entry.unwrap().path());
    for path in files.filter(|path| path.extension().is_some_and(|extension| extension == "toml")) {
        let names: toml::Table = std::fs::read_to_string(&path).unwrap().parse().unwrap();
        assert!(names.keys().all(|name| listed.contains(&name.as_str())), "{}", path.display());
    }
}

#[test]
fn every_mutants_edits_apply() {
    for name in cuda::mutants().keys() {
        KernelFile::built_in(&format!("{MUTANT}{name}")).unwrap();
    }
}

#[test]
fn a_panic_in_a_rust_function_is_a_shrunk_finding() {
    let corpus = tempfile::tempdir().unwrap();
    let declaration = Declaration { kv_lens: Some("1".parse().unwrap()), ..Declaration::default() };
    let copies_v = |call: &Call, out: &mut [f32]| {
        assert!(call.shape.q_len < 33, "too many rows");
        let values = call.v().values();
        for index @ [b, h, _, c] in attnfuzz::case::indices(call.out().dims) {
            out[call.out().position(index)] = values[call.v().position([b, h, 0, c])];
        }
    };
    let entrant = Entrant::own("mine", RustFunction::new(declaration, copies_v).unwrap());
    let plan = Plan { cases: Some(100), time: None, ..Plan::new(corpus.path()) };
    let record = campaign::run(vec![entrant], &plan, Record::new(), &|_| Ok(()));
    let [finding] = &record.findings[..] else { panic!("{:?}", record.findings) };
    assert_eq!((finding.shape.cells(), finding.message.as_str()), (33, "panic: too many rows"));
    assert!(record.backends[0].passed > 50);
}
