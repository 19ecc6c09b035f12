//! The built-in kernels under the real NVRTC, and a Rust function as a back end.

use attnfuzz::backend::RustFunction;
use attnfuzz::backend::cuda::{self, BUILT_IN, KernelFile, MUTANT};
use attnfuzz::campaign::{self, Entrant, Plan};
use attnfuzz::case::{Call, Declaration, Dtype};
use attnfuzz::report::Record;

/// Needs NVRTC on the library path, which `scripts/test` sees to.
#[test]
fn nvrtc_compiles_every_kernel_for_sm_80_and_sm_90() {
    let files = BUILT_IN.map(|kernel| KernelFile::built_in(kernel.name).unwrap());
    let example = KernelFile::read("examples/one_thread_a_row.cu".as_ref()).unwrap();
    for (file, dtype, architecture) in itertools::iproduct!(files.iter().chain([&example]), Dtype::ALL, [80, 90]) {
        assert!(cuda::compile_cubin(file, dtype, architecture).unwrap().starts_with(b"\x7fELF"));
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
