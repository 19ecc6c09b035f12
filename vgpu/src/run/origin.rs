//! Traces each NaN and infinity to the instruction that made it.
//!
//! Every byte of every register and of memory gets a shadow byte: a tag that names an origin, or 0. A step that only
//! moves bits is run a second time on the tags. Arithmetic passes a tag on if the value was already of its kind,
//! and otherwise is itself the origin. A finite result has no tag, so a NaN that is masked away leaves no trace.

use super::context::{Context, Handler, Outcome, Stop};
use crate::compile::{Data, Note, Program};
use crate::instructions::Format;
use crate::lanes::{Mask, Row, each};
use crate::ptx::Type;
use crate::{Error, Memory, Result};
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Origin {
    pub kernel: String,
    /// `FILE:LINE`, where the PTX has line numbers.
    pub source: Option<String>,
    /// It was not computed but read, from an input or from memory that nothing had written.
    pub was_loaded: bool,
}

#[derive(Default)]
pub(super) struct Origins {
    pub memory: Memory,
    pub parameters: Vec<u8>,
    pub tags: Tags,
}

#[derive(Default)]
pub(super) struct Tags {
    /// Tag 1 is the first.
    origins: Vec<Origin>,
    kernel: String,
}

impl Origins {
    pub fn begin_launch(&mut self, kernel: &str, memory: &Memory, parameter_bytes: usize) -> Result<()> {
        (self.tags.kernel, self.parameters) = (kernel.to_string(), vec![0; parameter_bytes]);
        self.memory.mirror(memory).map_err(|error| Error::unsupported(format!("memory to trace NaN in ({error})")))
    }

    pub fn at(&self, address: u64) -> Option<&Origin> {
        self.tags.origins.get(usize::from(self.memory.byte(address)?.checked_sub(1)?))
    }

    pub fn only(&self) -> Option<&Origin> {
        let mut is_stored = [false; 256];
        // A larger one is an input whose strides span gigabytes.
        for bytes in self.memory.allocations().filter(|bytes| bytes.len() < 1 << 30) {
            bytes.iter().for_each(|&tag| is_stored[usize::from(tag)] = true);
        }
        let stored = self.tags.origins.iter().zip(&is_stored[1..]).filter(|(_, is_stored)| **is_stored);
        let mut computed = stored.map(|(origin, _)| origin).filter(|origin| !origin.was_loaded);
        computed.next().filter(|_| computed.next().is_none())
    }
}

impl Tags {
    /// Once the tags run out, the rest share one that names nothing.
    fn of(&mut self, program: &Program, note: &Note) -> u8 {
        let (source, was_loaded) = (program.sources.describe(note.place), matches!(note.data, Data::Loads { .. }));
        let origin = Origin { kernel: self.kernel.clone(), source, was_loaded };
        let index = self.origins.iter().position(|known| *known == origin).unwrap_or(self.origins.len());
        if index == self.origins.len() && index + 1 < u8::MAX.into() {
            self.origins.push(origin);
        }
        index as u8 + 1
    }
}

pub(super) struct Tracer<'a> {
    pub shadow: Context<'a>,
    pub tags: &'a mut Tags,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Nan,
    Infinity,
}

/// Each value in a word of this type that is not finite: its kind, and the bits that it takes up.
fn non_finite(word: u32, ty: Type) -> impl Iterator<Item = (Kind, u32)> {
    Format::of(ty).filter(|_| ty != Type::F64).into_iter().flat_map(move |format| {
        (0..ty.bits()).step_by(format.bits() as usize).filter_map(move |shift| {
            let bits = u32::MAX >> (32 - format.bits());
            let value = format.decode(u64::from(word >> shift & bits));
            (!value.is_finite()).then_some((if value.is_nan() { Kind::Nan } else { Kind::Infinity }, bits << shift))
        })
    })
}

fn first_tag(tags: u32) -> Option<u8> {
    tags.to_be_bytes().into_iter().find(|&tag| tag != 0)
}

fn spread(tag: u8) -> u32 {
    u32::from_ne_bytes([tag; 4])
}

/// The inputs of a step as they were before it ran: values, then tags.
type Inputs = [(Row, Row)];

/// The tag of the first of these inputs, each a row and a lane, that is already of this kind.
fn inherited(inputs: &Inputs, mut places: impl Iterator<Item = (usize, usize, Type)>, kind: Kind) -> Option<u8> {
    places.find_map(|(row, lane, ty)| {
        let (value, tags) = (inputs[row].0[lane], inputs[row].1[lane]);
        if ty == Type::F64 {
            return first_tag(tags);
        }
        non_finite(value, ty).filter(|(found, _)| *found == kind).find_map(|(_, bits)| first_tag(tags & bits))
    })
}

impl Tracer<'_> {
    pub fn step(
        &mut self,
        program: &Program,
        at: usize,
        handler: &Handler,
        context: &mut Context,
        on: Mask,
    ) -> Outcome {
        let (operands, note) = (&program.steps[at].operands, &program.notes[at]);
        let (outputs, input_rows) = operands[..usize::from(note.outputs + note.inputs)].split_at(note.outputs.into());
        let inputs: Vec<(Row, Row)> =
            input_rows.iter().map(|&row| (*context.row(row), *self.shadow.row(row))).collect();
        let outcome = handler(context, operands, on);
        if !matches!(outcome, Ok(()) | Err(Stop::Poll)) {
            return outcome;
        }
        if let Data::Moves { controls } | Data::Loads { controls } = note.data {
            let is_control = |input: &usize| controls >> input & 1 == 1;
            let controls =
                || (0..inputs.len()).filter(is_control).map(|input| (usize::from(input_rows[input]), inputs[input]));
            controls().for_each(|(row, (values, _))| self.shadow.rows[row] = values);
            self.shadow.live = context.live;
            // It has just succeeded with the same addresses.
            let _ = handler(&mut self.shadow, operands, on);
            controls()
                .filter(|(row, _)| !outputs.contains(&(*row as u16)))
                .for_each(|(row, (_, tags))| self.shadow.rows[row] = tags);
        }
        // A NaN that is written in the program has no tag until something moves it.
        let has_constant = input_rows.iter().any(|&row| usize::from(row) < program.constants.len());
        let mut own_tag = None;
        for (output, &row) in outputs.iter().enumerate() {
            for lane in each(on) {
                let (value, tags) = (context.row(row)[lane], self.shadow.row(row)[lane]);
                let mut own = || *own_tag.get_or_insert_with(|| self.tags.of(program, note));
                let tags = match note.data {
                    Data::Tests => continue,
                    Data::Moves { .. } if !has_constant => continue,
                    Data::Moves { .. } | Data::Loads { .. } => {
                        let guesses =
                            [Type::F16x2, Type::Bf16x2, Type::F32].into_iter().flat_map(|ty| non_finite(value, ty));
                        guesses
                            .fold(tags, |all, (_, bits)| if all & bits == 0 { all | spread(own()) & bits } else { all })
                    }
                    Data::Mixes => inputs.iter().find_map(|(_, tags)| first_tag(tags[lane])).map_or(0, spread),
                    Data::Computes { to, .. } | Data::Multiplies { to, .. } => {
                        non_finite(value, to).fold(0, |all, (kind, bits)| {
                            let places = contributors(note.data, inputs.len(), output, lane, bits);
                            all | spread(inherited(&inputs, places.into_iter(), kind).unwrap_or_else(&mut own)) & bits
                        })
                    }
                };
                self.shadow.set_lane(row, lane, tags);
            }
        }
        outcome
    }
}

/// The rows and lanes, with their types, that one part of one result was computed from.
fn contributors(data: Data, inputs: usize, output: usize, lane: usize, bits: u32) -> Vec<(usize, usize, Type)> {
    let is_lower = bits & 1 == 1;
    match data {
        Data::Multiplies { from, to, a_rows, b_rows } => {
            let (a_rows, b_rows) = (usize::from(a_rows), usize::from(b_rows));
            let (half, parity) =
                if to == Type::F32 { (output / 2, output % 2) } else { (output, usize::from(!is_lower)) };
            let quad = |row: usize, quad: usize| (4 * quad..4 * quad + 4).map(move |lane| (row, lane, from));
            let a = (half..a_rows).step_by(2).flat_map(|row| quad(row, lane / 4));
            let b = (a_rows..a_rows + b_rows).flat_map(|row| quad(row, lane % 4 * 2 + parity));
            [(a_rows + b_rows + output, lane, to)].into_iter().chain(a).chain(b).collect()
        }
        // A conversion of two floats puts the second in the lower half.
        Data::Computes { from: Type::F32, to } if to != Type::F32 && inputs == 2 => {
            vec![(usize::from(is_lower), lane, Type::F32)]
        }
        Data::Computes { from, .. } => (0..inputs).map(|row| (row, lane, from)).collect(),
        _ => Vec::new(),
    }
}
