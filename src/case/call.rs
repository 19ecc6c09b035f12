//! Lowers a case to the buffers, strides and arguments that one route is given.

use super::given::residual_mask;
use super::paging::PageTable;
use super::{
    Array, AxisOrder, BATCH, COLUMN, Case, Dims, Dtype, Element, Execution, Garbage, HEAD, KvLayout, Limits, Part, ROW,
    Sequence, Shape, Storage, Tensor, Window, indices,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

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

/// A tensor that a back end is given. Those after V are there only if the case has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Input {
    Q,
    K,
    V,
    Mask,
    Bias,
    AlibiSlopes,
    Sinks,
    DOut,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// An index into the back end's routes.
    pub route: usize,
    pub shape: Shape,
    pub inputs: BTreeMap<Input, Array>,
    /// What is asked for, and how each must be laid out. They have no bytes.
    pub results: BTreeMap<Part, Array>,
    pub options: Options,
    #[serde(default, skip_serializing_if = "Execution::is_plain")]
    pub execution: Execution,
    /// On the virtual GPU, a warp that executes more instructions than this has hung.
    pub budget: u64,
    /// An element of a result, by its position there. The virtual GPU says where its NaN or infinity was made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traced: Option<(Part, usize)>,
}

fn cumulative(lengths: impl Iterator<Item = usize>) -> Vec<i32> {
    let ends = lengths.scan(0, |total, length| {
        *total += length as i32;
        Some(*total)
    });
    std::iter::once(0).chain(ends).collect()
}

impl Options {
    fn new(case: &Case, limits: &Limits, table: Option<&PageTable>) -> Options {
        let (shape, native) = (case.shape(), limits.native(case));
        let each = |field: &dyn Fn(&Sequence) -> i64| case.sequences.iter().map(|s| field(s) as i32).collect();
        let rows = |sequence: &Sequence| if limits.packed_q { sequence.q_len } else { shape.q_len };
        let pages = |row: &Vec<usize>| row.iter().map(|&page| page as i32).collect();
        Options {
            scale: Some(case.effective_scale()),
            softcap: case.softcap,
            causal: case.causal && native.causal,
            window: if native.window { case.window } else { Window::OPEN },
            q_offset: each(&|s| if native.positions { s.q_offset } else { 0 }),
            kv_start: each(&|s| if limits.kv_start { s.kv_start as i64 } else { 0 }),
            kv_end: each(&|s| if limits.kv_end { s.kv_end } else { shape.kv_len } as i64),
            cu_seqlens_q: cumulative(case.sequences.iter().map(rows)),
            cu_seqlens_k: cumulative(case.sequences.iter().map(|s| s.kv_end)),
            max_seqlen_q: shape.q_len,
            max_seqlen_k: shape.kv_len,
            block_table: table.map_or(Vec::new(), |table| table.entries.iter().map(pages).collect()),
        }
    }
}

impl Call {
    /// `case` must have come through [`Limits::admit`].
    pub fn new(case: &Case, limits: &Limits, route: usize) -> Call {
        let table = match case.layout.kv {
            KvLayout::Paged(paging) => Some((PageTable::new(case, paging), paging.page_size)),
            _ => None,
        };
        let options = Options::new(case, limits, table.as_ref().map(|(table, _)| table));
        let lowering = Lowering { case, axes: limits.axes, options: &options, table };
        let inputs = [
            (Input::Q, Some(lowering.queries(&case.q))),
            (Input::K, Some(lowering.keys(&case.k, case.garbage.map(Garbage::key)))),
            (Input::V, Some(lowering.keys(&case.v, case.garbage.map(Garbage::value)))),
            (Input::Mask, (!limits.folded(case).is_empty()).then(|| residual_mask(case, limits))),
            (Input::Bias, case.bias.as_ref().map(|bias| whole(bias, &[BATCH, HEAD, ROW, COLUMN]))),
            (Input::AlibiSlopes, case.alibi_slopes.as_ref().map(|slopes| whole(slopes, &[HEAD]))),
            (Input::Sinks, case.sinks.as_ref().map(|sinks| whole(sinks, &[HEAD]))),
            (Input::DOut, case.live_d_out().map(|d_out| lowering.queries(&d_out))),
        ];
        let inputs = inputs.into_iter().filter_map(|(name, array)| Some((name, array?))).collect();
        let results = case.parts().map(|part| (part, lowering.result(part))).collect();
        // Enough for one thread to do all of the work by itself.
        let budget = vgpu::Device::BUDGET + 64 * case.shape().work() as u64;
        let (shape, execution) = (case.shape(), case.execution);
        Call { route, shape, inputs, results, options, execution, budget, traced: None }
    }

    pub fn q(&self) -> &Array {
        &self.inputs[&Input::Q]
    }

    pub fn k(&self) -> &Array {
        &self.inputs[&Input::K]
    }

    pub fn v(&self) -> &Array {
        &self.inputs[&Input::V]
    }

    pub fn out(&self) -> &Array {
        &self.results[&Part::Out]
    }

    /// Where an element, given in the case's own axes, lies in its result. `None` in a row that does not exist.
    pub fn position(&self, part: Part, index @ [b, h, row, column]: Dims) -> Option<usize> {
        let layout = &self.results[&part];
        if layout.axes.contains(&BATCH) {
            return Some(layout.position(index));
        }
        let starts = if part.follows_keys() { &self.options.cu_seqlens_k } else { &self.options.cu_seqlens_q };
        let packed_row = starts[b] as usize + row;
        (packed_row < starts[b + 1] as usize).then(|| layout.position([0, h, packed_row, column]))
    }

    /// Puts a result back in the case's own axes, which are `dims`. Rows that do not exist are 0.
    pub fn unpack(&self, part: Part, dims: Dims, dtype: Dtype, bytes: &[u8]) -> Tensor {
        let (layout, values) = (&self.results[&part], Element::from(dtype).decode(bytes));
        if layout.axes.contains(&BATCH) && layout.axes.is_sorted() {
            return Tensor::exact(dims, dtype, values);
        }
        let mut ordered = vec![0.0; dims.iter().product()];
        for (row, out) in indices([dims[0], dims[1], dims[2], 1]).zip(ordered.chunks_mut(dims[3])) {
            if let Some(first) = self.position(part, row) {
                out.iter_mut().enumerate().for_each(|(c, x)| *x = values[first + c * layout.strides[COLUMN]]);
            }
        }
        Tensor::exact(dims, dtype, ordered)
    }
}

/// A tensor as it is, of which the back end sees only some axes.
fn whole(tensor: &Tensor, axes: &[usize]) -> Array {
    let mut array = Array::placed(tensor.dtype().into(), tensor.dims(), Storage::default(), AxisOrder::Bhsd, false);
    array.element.encode(tensor.values(), &mut array.bytes);
    Array { axes: axes.to_vec(), ..array }
}

impl Case {
    /// dO, with zeros in the rows that do not exist.
    fn live_d_out(&self) -> Option<Tensor> {
        let d_out = self.d_out.as_ref()?;
        let live = |index: Dims| if index[ROW] < self.sequences[index[BATCH]].q_len { d_out.at(index) } else { 0.0 };
        let is_ragged = super::Feature::RaggedQueries.is_in(self);
        Some(if is_ragged { d_out.rebuilt(d_out.dims(), live) } else { d_out.clone() })
    }
}

struct Lowering<'a> {
    case: &'a Case,
    axes: AxisOrder,
    options: &'a Options,
    table: Option<(PageTable, usize)>,
}

impl Lowering<'_> {
    /// Dense, or with the rows of all sequences end to end if `starts` says where each begins.
    fn placed(&self, dtype: Dtype, dims: Dims, storage: Storage, starts: Option<&[i32]>) -> Array {
        let Some(starts) = starts else { return Array::placed(dtype.into(), dims, storage, self.axes, false) };
        Array::placed(dtype.into(), [1, dims[1], starts[dims[0]] as usize, dims[3]], storage, AxisOrder::Bshd, true)
    }

    fn query_starts(&self) -> Option<&[i32]> {
        self.case.layout.packed_q.then_some(&self.options.cu_seqlens_q)
    }

    fn key_starts(&self) -> Option<&[i32]> {
        (self.case.layout.kv == KvLayout::Packed).then_some(&self.options.cu_seqlens_k)
    }

    fn result(&self, part: Part) -> Array {
        let starts = if part.follows_keys() { self.key_starts() } else { self.query_starts() };
        let array = self.placed(self.case.dtype(), self.case.dims_of(part), Storage::default(), starts);
        if part != Part::Lse {
            return array;
        }
        // Libraries put its heads before its rows, whatever the layout.
        let lse = Array::placed(Element::F32, array.dims, Storage::default(), AxisOrder::Bhsd, false);
        Array { axes: [BATCH, HEAD, ROW][usize::from(starts.is_some())..].to_vec(), ..lse }
    }

    fn queries(&self, tensor: &Tensor) -> Array {
        let (dims, starts) = (tensor.dims(), &self.options.cu_seqlens_q);
        let mut array = self.placed(tensor.dtype(), dims, tensor.storage, self.query_starts());
        array.allocate(None);
        for [b, h, ..] in indices([dims[0], dims[1], 1, 1]) {
            let start = if self.case.layout.packed_q { [0, h, starts[b] as usize, 0] } else { [b, h, 0, 0] };
            array.write_rows(start, tensor.rows(b, h, 0..(starts[b + 1] - starts[b]) as usize));
        }
        array
    }

    fn keys(&self, tensor: &Tensor, garbage: Option<f32>) -> Array {
        let (dims, dtype) = (tensor.dims(), tensor.dtype());
        let mut array = match &self.table {
            Some((table, size)) => {
                let pages = [table.pages, dims[1], *size, dims[3]];
                Array::placed(dtype.into(), pages, tensor.storage, AxisOrder::Bshd, false)
            }
            None => self.placed(dtype, dims, tensor.storage, self.key_starts()),
        };
        array.allocate(garbage.or(self.table.is_some().then_some(0.0)));
        for [b, h, ..] in indices([dims[0], dims[1], 1, 1]) {
            let sequence = self.case.sequences[b];
            let keys = match garbage {
                Some(_) => sequence.keys(),
                None if self.case.layout.kv == KvLayout::Dense => 0..dims[2],
                None => 0..sequence.kv_end,
            };
            match (&self.table, self.key_starts()) {
                (Some((table, size)), _) => {
                    for page in keys.start / size..keys.end.div_ceil(*size) {
                        let part = keys.start.max(page * size)..keys.end.min((page + 1) * size);
                        array.write_rows([table.entries[b][page], h, part.start % size, 0], tensor.rows(b, h, part));
                    }
                }
                (None, Some(starts)) => {
                    array.write_rows([0, h, starts[b] as usize + keys.start, 0], tensor.rows(b, h, keys))
                }
                (None, None) => array.write_rows([b, h, keys.start, 0], tensor.rows(b, h, keys)),
            }
        }
        array
    }
}
