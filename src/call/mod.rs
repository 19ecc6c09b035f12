//! Lowers a case to the buffers, strides and arguments that one route is given. Only here do values become bytes.

mod array;
mod given;
mod paging;

pub use array::{Array, Encoding, Far};

use crate::case::{
    AxisOrder, BATCH, COLUMN, Case, Descales, Dims, Dtype, Execution, Garbage, HEAD, KvLayout, Part, ROW, Shape, Slack,
    Storage, Tensor, indices,
};
use crate::limits::{Limits, Options};
use crate::options::{self, Feature, Input, Placement};
use given::residual_mask;
use itertools::Itertools;
use paging::PageTable;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// An index into the back end's routes.
    pub route: usize,
    pub shape: Shape,
    pub inputs: BTreeMap<Input, Array>,
    /// What is asked for, and how each must be laid out. They have no bytes.
    pub results: BTreeMap<Part, Array>,
    pub options: Options,
    /// V must be given as a view of K's buffer. Its own array has a copy of that.
    #[serde(default, skip_serializing_if = "crate::case::is_default")]
    pub shared_kv: bool,
    #[serde(default, skip_serializing_if = "crate::case::is_default")]
    pub execution: Execution,
    /// On the virtual GPU, a warp that executes more instructions than this has hung.
    pub budget: u64,
    /// An element of a result, by its position there. The virtual GPU says where its NaN or infinity was made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traced: Option<(Part, usize)>,
}

impl Call {
    /// `case` must have come through [`Limits::admit`].
    pub fn new(case: &Case, limits: &Limits, route: usize) -> Call {
        let codes = case.quantised.map(|_| case.as_codes());
        let case = codes.as_ref().unwrap_or(case);
        let table = case.layout.paging().map(|paging| (PageTable::new(case, paging), paging.page_size));
        let mut options = options::lowered(case, limits);
        let entries = table.iter().flat_map(|(table, _)| &table.entries);
        options.block_table = entries.map(|pages| pages.iter().map(|&page| page as i32).collect()).collect();
        let lowering = Lowering { case, limits, options: &options, table };
        let inputs = Input::all().filter_map(|input| Some((input, lowering.input(input)?))).collect();
        let results = case.parts().map(|part| (part, lowering.result(part))).collect();
        // Enough for one thread to do all of the work by itself.
        let budget = vgpu::Device::BUDGET + 64 * case.shape().work() as u64;
        let (shape, execution) = (case.shape(), case.execution);
        Call { route, shape, inputs, results, options, shared_kv: case.shared_kv, execution, budget, traced: None }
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
        let rows = self.packed_rows(part, b);
        (row < rows.len()).then(|| layout.position([0, h, rows.start + row, column]))
    }

    /// The rows of a packed result that belong to one sequence.
    pub fn packed_rows(&self, part: Part, batch: usize) -> Range<usize> {
        let Options { cu_seqlens_q, cu_seqlens_k, q_end, kv_end, .. } = &self.options;
        let (starts, lengths) = if part.follows_keys() { (cu_seqlens_k, kv_end) } else { (cu_seqlens_q, q_end) };
        starts[batch] as usize..lengths.get(batch).map_or(starts[batch + 1], |length| starts[batch] + length) as usize
    }

    /// The rows of a packed output that belong to no sequence.
    pub fn padded_slots(&self) -> Vec<usize> {
        let mut is_free = vec![!self.out().axes.contains(&BATCH); self.out().dims[ROW]];
        if is_free.contains(&true) {
            (0..self.shape.batch).for_each(|batch| is_free[self.packed_rows(Part::Out, batch)].fill(false));
        }
        is_free.into_iter().positions(|is_free| is_free).collect()
    }

    /// Puts a result back in the case's own axes, which are `dims`. Rows that do not exist are 0.
    pub fn unpack(&self, part: Part, dims: Dims, dtype: Dtype, bytes: &[u8]) -> Tensor {
        let (layout, values) = (&self.results[&part], Encoding::from(dtype).decode(bytes));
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

struct Lowering<'a> {
    case: &'a Case,
    limits: &'a Limits,
    options: &'a Options,
    table: Option<(PageTable, usize)>,
}

impl Lowering<'_> {
    /// `None` if the back end is not given it.
    fn input(&self, input: Input) -> Option<Array> {
        let (case, definition) = (self.case, input.definition());
        let code = case.quantised.filter(|_| case.is_coded(input)).map(|own| Encoding::Code(own.dtype));
        let element = |tensor: &Tensor| code.unwrap_or(tensor.dtype().into());
        match (definition.placement, case.tensor(input)) {
            (Placement::Folded, _) => self.limits.folded(case).next().map(|_| residual_mask(case, self.limits)),
            (_, None) => None,
            (Placement::Queries, Some(tensor)) => Some(self.queries(tensor, element(tensor), self.spare_query())),
            (Placement::Output, Some(own)) => Some(self.queries(&self.zeroed_in_absent_rows(own), element(own), 0.0)),
            (Placement::Cache(_), Some(tensor)) if input == Input::V && case.shared_kv => {
                let mut view = self.input(Input::K)?;
                view.dims[COLUMN] = tensor.dims()[COLUMN];
                Some(view)
            }
            (Placement::Cache(garbage), Some(own)) => Some(self.keys(own, element(own), case.garbage.map(garbage))),
            (Placement::QueryDescale, Some(tensor)) => Some(self.query_descale(tensor)),
            (Placement::Descale, Some(tensor)) => Some(self.descale(tensor)),
            (Placement::Whole, Some(tensor)) => Some(Array::whole(tensor, definition.given_axes())),
        }
    }

    fn descale(&self, tensor: &Tensor) -> Array {
        match self.limits.descales {
            Descales::Tensor => Array::whole(tensor, vec![BATCH]),
            Descales::Head => Array::whole(tensor, vec![BATCH, HEAD]),
            Descales::Token => {
                let garbage = self.case.garbage.map(|it| if it == Garbage::Nan { f32::NAN } else { tensor.largest() });
                let mut array = self.keys(tensor, Encoding::F32, garbage);
                array.axes.retain(|&axis| axis != COLUMN);
                array
            }
        }
    }

    fn query_descale(&self, tensor: &Tensor) -> Array {
        let shape = self.case.shape();
        match self.limits.descales {
            Descales::Tensor => self.descale(tensor),
            Descales::Head => {
                self.descale(&tensor.select(HEAD, &(0..shape.q_heads).step_by(shape.group()).collect_vec()))
            }
            Descales::Token => {
                let mut array = self.queries(tensor, Encoding::F32, self.spare_query());
                array.axes.retain(|&axis| axis != COLUMN);
                array
            }
        }
    }

    /// What the queries that belong to no sequence hold.
    fn spare_query(&self) -> f32 {
        if self.case.garbage == Some(Garbage::Nan) { f32::NAN } else { 1.0 }
    }

    fn zeroed_in_absent_rows(&self, tensor: &Tensor) -> Tensor {
        if !Feature::RaggedQueries.is_in(self.case) {
            return tensor.clone();
        }
        let exists = |index: Dims| index[ROW] < self.case.sequences[index[BATCH]].q_len;
        tensor.rebuilt(tensor.dims(), |index| if exists(index) { tensor.at(index) } else { 0.0 })
    }

    /// Dense, or with the rows of all sequences end to end if `starts` says where each begins.
    fn placed(&self, element: Encoding, dims: Dims, storage: Storage, starts: Option<&[i32]>) -> Array {
        let Some(starts) = starts else { return Array::placed(element, dims, storage, self.limits.axes, false) };
        let tokens = starts[dims[0]] as usize + self.case.layout.slack.after;
        Array::placed(element, [1, dims[1], tokens, dims[3]], storage, AxisOrder::Bshd, true)
    }

    fn query_starts(&self) -> Option<&[i32]> {
        self.case.layout.packed_q.then_some(&self.options.cu_seqlens_q)
    }

    fn key_starts(&self) -> Option<&[i32]> {
        (self.case.layout.kv == KvLayout::Packed).then_some(&self.options.cu_seqlens_k)
    }

    fn result(&self, part: Part) -> Array {
        let starts = if part.follows_keys() { self.key_starts() } else { self.query_starts() };
        let array = self.placed(self.case.out_dtype().into(), self.case.dims_of(part), Storage::default(), starts);
        if part != Part::Lse {
            return array;
        }
        // Libraries put its heads before its rows, whatever the layout.
        let lse = Array::contiguous(Encoding::F32, array.dims);
        Array { axes: [BATCH, HEAD, ROW][usize::from(starts.is_some())..].to_vec(), ..lse }
    }

    fn has_slack(&self) -> bool {
        self.case.layout.slack != Slack::default()
    }

    fn queries(&self, tensor: &Tensor, element: Encoding, spare: f32) -> Array {
        let (dims, starts) = (tensor.dims(), self.query_starts());
        let mut array = self.placed(element, dims, tensor.storage, starts);
        array.allocate(self.has_slack().then_some(spare));
        for [b, h, ..] in indices([dims[0], dims[1], 1, 1]) {
            match starts {
                Some(at) => {
                    array.write_rows([0, h, at[b] as usize, 0], tensor.rows(b, h, 0..self.case.sequences[b].q_len))
                }
                None => array.write_rows([b, h, 0, 0], tensor.rows(b, h, 0..dims[ROW])),
            }
        }
        array
    }

    fn keys(&self, tensor: &Tensor, element: Encoding, garbage: Option<f32>) -> Array {
        let dims = tensor.dims();
        let mut array = match &self.table {
            Some((table, size)) => {
                let pages = [table.pages, dims[1], *size, dims[3]];
                Array::placed(element, pages, tensor.storage, AxisOrder::Bshd, false)
            }
            None => self.placed(element, dims, tensor.storage, self.key_starts()),
        };
        array.allocate(garbage.or((self.table.is_some() || self.has_slack()).then_some(0.0)));
        if let Some((table, size)) = self.table.as_ref().filter(|_| Feature::NanPages.is_in(self.case)) {
            let nan = vec![f32::NAN; size * dims[COLUMN]];
            for (page, h) in table.unused(self.case, *size).cartesian_product(0..dims[HEAD]) {
                array.write_rows([page, h, 0, 0], &nan);
            }
        }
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
                (None, Some(at)) => array.write_rows([0, h, at[b] as usize + keys.start, 0], tensor.rows(b, h, keys)),
                (None, None) => array.write_rows([b, h, keys.start, 0], tensor.rows(b, h, keys)),
            }
        }
        array
    }
}
