//! The built-in kernels under the real NVRTC, and a Rust function as a back end.

use attnfuzz::backend::RustFunction;
use attnfuzz::backend::cuda::{self, BUILT_IN, KernelFile, MUTANT, Target, Toolkit};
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
