//! Strides, packing, pages, and the order in which a kernel is run. No right answer depends on them.
//! They go with a case's shape, so `generate` draws them with it.

use super::terms::*;

const USUAL_PAGE_SIZE: usize = 16;
const MAX_PAGE_SIZE: usize = 1 << 16;

pub const OPTION: Definition = Definition {
    keywords: &[
        (Keyword::CuSeqlensQ, Form::Int32, &[]),
        (Keyword::CuSeqlensK, Form::Int32, &[]),
        (Keyword::MaxSeqlenQ, Form::Plain, &[]),
        (Keyword::MaxSeqlenK, Form::Plain, &[]),
        (Keyword::BlockTable, Form::Int32, &["page_table"]),
        (Keyword::Out, Form::Out, &[]),
    ],
    draw: &[],
    regrow: None,
    validate: Some(validate),
    refusal: None,
    restore: Some(restore),
    lower: Some(lower),
    complexity: Some(complexity),
    simpler: &[(Pass::Switches, plainer), (Pass::Numbers, tighter)],
    shown,
    script: &[],
    rules: Vec::new,
};

pub const STRIDED: FeatureDefinition = FeatureDefinition {
    phrase: "non-contiguous inputs",
    is_in: |case| case.inputs().iter().any(|tensor| tensor.storage.is_strided()),
    intake: Intake::Follows(|limits| limits.strides != Strides::Contiguous),
    remove: Some(|case| case.inputs_mut().into_iter().for_each(unstride)),
    roles: &[Essential, Turn(6), TestedBy("strides"), RuledOutBy("contiguous=True")],
};
pub const FAR_OFFSETS: FeatureDefinition = FeatureDefinition {
    phrase: "offsets past 2^31 elements",
    is_in: |case| case.inputs().iter().any(|tensor| tensor.storage.far.is_some()),
    intake: STRIDED.intake,
    remove: Some(|case| case.inputs_mut().into_iter().for_each(|tensor| tensor.storage.far = None)),
    roles: &[LargeIndices, Counted, Essential],
};
pub const PACKED: FeatureDefinition = FeatureDefinition {
    phrase: "packed sequences",
    is_in: |case| case.layout.packed_q || case.layout.kv == KvLayout::Packed,
    intake: Intake::Follows(|limits| limits.packed_q || limits.packed_kv),
    remove: None,
    roles: &[],
};
pub const PAGED: FeatureDefinition = FeatureDefinition {
    phrase: "a paged cache",
    is_in: |case| case.layout.paging().is_some(),
    intake: Intake::Follows(|limits| limits.page_sizes.is_some()),
    remove: None,
    roles: &[],
};

fn unstride(tensor: &mut Tensor) {
    tensor.storage = Storage { far: tensor.storage.far, ..Storage::default() };
}

fn with_paging(case: &Case, paging: Paging) -> Case {
    case.with(|case| case.layout.kv = KvLayout::Paged(paging))
}

fn validate(case: &Case) -> Result<()> {
    let far = case.inputs().iter().filter(|tensor| tensor.storage.far.is_some()).count();
    ensure!(far <= 1, "only one tensor can have a `far` axis");
    let mut margins = 0.0;
    for (name, tensor) in Input::all().zip(case.inputs()) {
        let (mut dims, Storage { before, after, .. }) = (tensor.dims(), tensor.storage);
        if let Some(Paging { page_size, .. }) = case.layout.paging().filter(|_| name != Input::Q) {
            ensure!((1..=MAX_PAGE_SIZE).contains(&page_size), "page_size must be from 1 to {MAX_PAGE_SIZE}");
            (dims[BATCH], dims[ROW]) = (dims[BATCH] * dims[ROW].div_ceil(page_size) + 1, page_size);
        }
        let stored = count_elements([0, 1, 2, 3].map(|i| dims[i].saturating_add(before[i]).saturating_add(after[i])));
        let fits = stored <= 2.0 * MAX_ELEMENTS;
        ensure!(fits, "the case is too large: the storage of {name} is past the limit of 2^29 elements");
        margins += stored - tensor.values().len() as f64;
    }
    if margins > 0.0 { case.shape().check_memory(margins, case.d_out.is_some()) } else { Ok(()) }
}

fn restore(case: &mut Case, limits: &Limits) {
    let paging = case.layout.paging().unwrap_or(Paging::in_order(USUAL_PAGE_SIZE));
    let kv = match &limits.page_sizes {
        Some(sizes) => KvLayout::Paged(Paging { page_size: sizes.nearest(paging.page_size), ..paging }),
        None if limits.packed_kv => KvLayout::Packed,
        None => KvLayout::Dense,
    };
    case.layout = Layout { packed_q: limits.packed_q, kv, ..case.layout };
    for tensor in case.inputs_mut().into_iter().filter(|tensor| !limits.strides.allow(tensor.storage)) {
        tensor.storage = Storage::default();
    }
}

/// The block table is left to `call`, which assigns the pages.
fn lower(case: &Case, limits: &Limits, options: &mut Options) {
    let Shape { q_len, kv_len, .. } = case.shape();
    (options.max_seqlen_q, options.max_seqlen_k) = (q_len, kv_len);
    let (mut rows, mut keys) = (vec![0], vec![0]);
    for (b, sequence) in case.sequences.iter().enumerate() {
        rows.push(rows[b] + if limits.packed_q { sequence.q_len } else { q_len } as i32);
        keys.push(keys[b] + sequence.kv_end as i32);
    }
    (options.cu_seqlens_q, options.cu_seqlens_k) = (rows, keys);
}

fn complexity(case: &Case) -> Complexity {
    let (storages, paging) = (case.inputs().map(|tensor| tensor.storage), case.layout.paging());
    let of_pages = paging.into_iter().flat_map(|paging| [paging.share, paging.shuffle.is_some()]);
    let of_execution = [case.execution.schedule != 0, case.execution.tuning != 0];
    let switches = itertools::chain!(storages.map(|storage| storage.is_strided()), of_pages, of_execution);
    let margins = storages.iter().flat_map(|s| itertools::chain!(s.before, s.after, s.order.map(|_| 1)));
    let numbers = margins.chain(paging.map(|paging| paging.page_size)).sum::<usize>() as u64;
    Complexity { switches: switches.filter(|&is_on| is_on).count(), numbers, values: 0 }
}

fn plainer(case: &Case, _: &Limits) -> Vec<Case> {
    let contiguous = (0..3).map(|input| case.with(|case| unstride(case.inputs_mut()[input])));
    let pagings = case.layout.paging().map(|own| [Paging { share: false, ..own }, Paging { shuffle: None, ..own }]);
    contiguous.chain(pagings.into_iter().flatten().map(|paging| with_paging(case, paging))).collect()
}

fn tighter(case: &Case, limits: &Limits) -> Vec<Case> {
    let mut candidates = Vec::new();
    for (input, own) in case.inputs().map(|tensor| tensor.storage).into_iter().enumerate() {
        let mut storages = Vec::from_iter(own.order.map(|_| Storage { order: None, ..own }));
        for axis in 0..4 {
            let with = |margins: Dims, n| std::array::from_fn(|other| if other == axis { n } else { margins[other] });
            storages.extend(below(own.before[axis]).map(|n| Storage { before: with(own.before, n), ..own }));
            storages.extend(below(own.after[axis]).map(|n| Storage { after: with(own.after, n), ..own }));
        }
        candidates.extend(storages.into_iter().map(|storage| case.with(|c| c.inputs_mut()[input].storage = storage)));
    }
    if let (Some(own), Some(allowed)) = (case.layout.paging(), &limits.page_sizes) {
        let smaller = allowed.worth_trying_below(own.page_size).into_iter();
        candidates.extend(smaller.map(|page_size| with_paging(case, Paging { page_size, ..own })));
    }
    candidates
}

fn shown(case: &Case) -> Vec<String> {
    let mut parts =
        [Feature::Strided, Feature::FarOffsets, Feature::Packed].map(|feature| feature.shown(case)).concat();
    parts.extend(case.layout.paging().map(|paging| format!("pages of {}", paging.page_size)));
    parts.extend((case.execution.schedule != 0).then(|| format!("schedule {}", case.execution.schedule)));
    parts
}
