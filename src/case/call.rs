//! Lowers a case to the buffers, strides and arguments that one route is given.

use super::paging::PageTable;
use super::{
    Array, AxisOrder, Case, Dims, Dtype, Element, Garbage, KvLayout, Limits, Sequence, Storage, Tensor, Window, indices,
};
use serde::{Deserialize, Serialize};

/// Everything but the tensors. What a route has no keyword for holds its
/// neutral value here, and is in the mask instead.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// `None` only when the back end's own default is being measured.
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub causal: bool,
    pub window: Window,
    pub q_offset: Vec<i32>,
    pub kv_start: Vec<i32>,
    pub kv_end: Vec<i32>,
    pub cu_seqlens_q: Vec<i32>,
    pub cu_seqlens_k: Vec<i32>,
    pub max_seqlen_q: usize,
    pub max_seqlen_k: usize,
    /// Empty unless the cache is paged.
    pub block_table: Vec<Vec<i32>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// An index into the back end's routes.
    pub route: usize,
    pub shape: super::Shape,
    pub q: Array,
    pub k: Array,
    pub v: Array,
    /// `None` where it would hide nothing.
    pub mask: Option<Array>,
    /// How the result must be laid out. It has no bytes.
    pub out: Array,
    pub options: Options,
}

fn cumulative(lengths: impl Iterator<Item = usize>) -> Vec<i32> {
    let mut total = 0;
    std::iter::once(0)
        .chain(lengths.map(|length| {
            total += length as i32;
            total
        }))
        .collect()
}

impl Call {
    /// `case` must have come through [`Limits::admit`].
    pub fn new(case: &Case, limits: &Limits, route: usize) -> Call {
        let (shape, native) = (case.shape(), limits.native(case));
        let each = |field: &dyn Fn(&Sequence) -> i64| case.sequences.iter().map(|s| field(s) as i32).collect();
        let mut options = Options {
            scale: Some(case.effective_scale()),
            softcap: case.softcap,
            causal: case.causal && native.causal,
            window: if native.window { case.window } else { Window::OPEN },
            q_offset: each(&|s| if native.causal || native.window { s.q_offset } else { 0 }),
            kv_start: each(&|s| if limits.kv_start { s.kv_start as i64 } else { 0 }),
            kv_end: each(&|s| if limits.kv_end { s.kv_end } else { shape.kv_len } as i64),
            cu_seqlens_q: cumulative(
                case.sequences.iter().map(|s| if limits.packed_q { s.q_len } else { shape.q_len }),
            ),
            cu_seqlens_k: cumulative(case.sequences.iter().map(|s| s.kv_end)),
            max_seqlen_q: shape.q_len,
            max_seqlen_k: shape.kv_len,
            block_table: Vec::new(),
        };
        let table = match case.layout.kv {
            KvLayout::Paged(paging) => Some((PageTable::new(case, paging), paging.page_size)),
            _ => None,
        };
        if let Some((table, _)) = &table {
            options.block_table =
                table.entries.iter().map(|row| row.iter().map(|&page| page as i32).collect()).collect();
        }
        let lowering = Lowering { case, axes: limits.axes, options: &options, table };
        Call {
            route,
            shape,
            q: lowering.queries(&case.q),
            k: lowering.keys(&case.k, case.garbage.map(Garbage::key)),
            v: lowering.keys(&case.v, case.garbage.map(Garbage::value)),
            mask: (!limits.folded(case).is_empty()).then(|| residual_mask(case, limits)),
            out: lowering.query_shaped(case.dtype(), shape.out_dims(), Storage::default()),
            options,
        }
    }

    pub fn inputs(&self) -> impl Iterator<Item = (&'static str, &Array)> {
        [("q", &self.q), ("k", &self.k), ("v", &self.v)].into_iter().chain(self.mask.iter().map(|mask| ("mask", mask)))
    }

    pub fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Array> {
        [&mut self.q, &mut self.k, &mut self.v].into_iter().chain(&mut self.mask)
    }

    /// Puts a result, laid out as `self.out`, back in the case's own axes. Rows that do not exist are 0.
    pub fn unpack(&self, dtype: Dtype, bytes: &[u8]) -> Tensor {
        let (dims, packed) = (self.shape.out_dims(), self.out.axes.len() == 3);
        let values = self.out.element.decode(bytes);
        if self.out.axes == AxisOrder::Bhsd.axes() {
            return Tensor::new(dims, dtype, values);
        }
        let starts = &self.options.cu_seqlens_q;
        let mut ordered = vec![0.0; dims.iter().product()];
        for ([b, h, row, _], out) in indices([dims[0], dims[1], dims[2], 1]).zip(ordered.chunks_mut(dims[3])) {
            let packed_row = starts[b] as usize + row;
            if packed_row < starts[b + 1] as usize {
                let first = self.out.position(if packed { [0, h, packed_row, 0] } else { [b, h, row, 0] });
                out.iter_mut().enumerate().for_each(|(c, x)| *x = values[first + c * self.out.strides[3]]);
            }
        }
        Tensor::new(dims, dtype, ordered)
    }
}

struct Lowering<'a> {
    case: &'a Case,
    axes: AxisOrder,
    options: &'a Options,
    table: Option<(PageTable, usize)>,
}

impl Lowering<'_> {
    fn packed(dtype: Dtype, dims: Dims, storage: Storage, starts: &[i32]) -> Array {
        let total = starts[dims[0]] as usize;
        Array::placed(dtype.into(), [1, dims[1], total, dims[3]], storage, AxisOrder::Bshd, true)
    }

    fn query_shaped(&self, dtype: Dtype, dims: Dims, storage: Storage) -> Array {
        if self.case.layout.packed_q {
            Self::packed(dtype, dims, storage, &self.options.cu_seqlens_q)
        } else {
            Array::placed(dtype.into(), dims, storage, self.axes, false)
        }
    }

    fn queries(&self, tensor: &Tensor) -> Array {
        let (dims, starts) = (tensor.dims(), &self.options.cu_seqlens_q);
        let mut array = self.query_shaped(tensor.dtype(), dims, tensor.storage);
        array.allocate(None);
        for [b, h, ..] in indices([dims[0], dims[1], 1, 1]) {
            let start = if self.case.layout.packed_q { [0, h, starts[b] as usize, 0] } else { [b, h, 0, 0] };
            array.write_rows(start, tensor.rows(b, h, 0..(starts[b + 1] - starts[b]) as usize));
        }
        array
    }

    fn keys(&self, tensor: &Tensor, garbage: Option<f32>) -> Array {
        let (dims, dtype, starts) = (tensor.dims(), tensor.dtype(), &self.options.cu_seqlens_k);
        let packed = self.case.layout.kv == KvLayout::Packed;
        let mut array = match &self.table {
            Some((table, size)) => Array::placed(
                dtype.into(),
                [table.pages, dims[1], *size, dims[3]],
                tensor.storage,
                AxisOrder::Bshd,
                false,
            ),
            None if packed => Self::packed(dtype, dims, tensor.storage, starts),
            None => Array::placed(dtype.into(), dims, tensor.storage, self.axes, false),
        };
        array.allocate(garbage.or(self.table.is_some().then_some(0.0)));
        for [b, h, ..] in indices([dims[0], dims[1], 1, 1]) {
            let sequence = self.case.sequences[b];
            let keys = match garbage {
                Some(_) => sequence.keys(),
                None if self.case.layout.kv == KvLayout::Dense => 0..dims[2],
                None => 0..sequence.kv_end,
            };
            match &self.table {
                Some((table, size)) => {
                    for page in keys.start / size..keys.end.div_ceil(*size) {
                        let part = keys.start.max(page * size)..keys.end.min((page + 1) * size);
                        array.write_rows([table.entries[b][page], h, part.start % size, 0], tensor.rows(b, h, part));
                    }
                }
                None if packed => array.write_rows([0, h, starts[b] as usize + keys.start, 0], tensor.rows(b, h, keys)),
                None => array.write_rows([b, h, keys.start, 0], tensor.rows(b, h, keys)),
            }
        }
        array
    }
}

impl Limits {
    /// The same problem as the route is told it: garbage in place, and what it has no keyword for moved into the mask.
    pub fn as_given(&self, case: &Case) -> Case {
        let (shape, native) = (case.shape(), self.native(case));
        case.with(|given| {
            // Past a packed sequence there is nothing, which a kernel's tiles fill with zeros.
            let garbage = case.garbage.or(self.packed_kv.then_some(Garbage::Finite { key: 0.0, value: 0.0 }));
            given.k = case.with_garbage(&case.k, garbage.map(Garbage::key));
            given.v = case.with_garbage(&case.v, garbage.map(Garbage::value));
            given.garbage = None;
            if self.folded(case).is_empty() {
                return;
            }
            given.mask = Some(Tensor::new(shape.mask_dims(), Dtype::F32, residual_mask(case, self).values()));
            given.causal &= native.causal;
            given.window = if native.window { case.window } else { Window::OPEN };
            for sequence in &mut given.sequences {
                sequence.kv_start = if self.kv_start { sequence.kv_start } else { 0 };
                sequence.kv_end = if self.kv_end { sequence.kv_end } else { shape.kv_len };
            }
        })
    }
}

/// Only what the route's own options leave out, so that an ignored option still shows.
fn residual_mask(case: &Case, limits: &Limits) -> Array {
    let (shape, native) = (case.shape(), limits.native(case));
    let mut array = Array::placed(Element::Bool, shape.mask_dims(), Storage::default(), AxisOrder::Bhsd, false);
    array.bytes = vec![0; array.length];
    let window = if native.window { Window::OPEN } else { case.window };
    for ([b, _, row, _], out) in indices([shape.batch, 1, shape.q_len, 1]).zip(array.bytes.chunks_mut(shape.kv_len)) {
        let sequence = Sequence {
            kv_start: if limits.kv_start { 0 } else { case.sequences[b].kv_start },
            kv_end: if limits.kv_end { shape.kv_len } else { case.sequences[b].kv_end },
            ..case.sequences[b]
        };
        let span = sequence.span(row, case.causal && !native.causal, window);
        match case.mask_row(b, 0, row) {
            Some(pattern) => span.for_each(|key| out[key] = u8::from(pattern[key] != 0.0)),
            None => out[span].fill(1),
        }
    }
    array
}
