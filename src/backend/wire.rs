//! What the command and a worker say to each other. `python/attnfuzz/wire.py` is the other end.
//!
//! A message is a little-endian `u64` count of parts, the length of each part,
//! and the parts: JSON first, then raw buffers. It travels over a socket that
//! the worker gets as its standard input, so nothing that it prints can get in.

use super::gpu_choice::VirtualGpu;
use super::{Code, Description, Device, Inside, Outcome, PythonSource};
use crate::call::Call;
use crate::limits::Keyword;
use crate::options::Form;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, IoSlice, Read, Write};

/// Far more than the buffers of any batch, so that stray bytes are not taken for a message.
const MAX_PARTS: u64 = 1 << 14;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request<'a> {
    /// Followed by the buffers of each call's inputs, in order. Each call is answered as soon as it has run,
    /// so the first without an answer is the one that crashed or hung.
    Run { calls: Vec<Cow<'a, Call>>, seconds: f64 },
    /// Asks for one route's [`PythonSource`].
    Source(usize),
    /// Asks for the digests of the code under test.
    Code,
    /// Answers [`Reply::WhichGpu`]. `None` is a real one.
    Gpu(Option<VirtualGpu>),
    /// Answers [`Reply::WhichKeywords`], with how each is passed and what libraries call it.
    #[serde(skip_deserializing)]
    Keywords(Vec<(Keyword, Form, &'a [&'a str])>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reply {
    /// From a Python worker that is starting, and has found that it needs a GPU.
    WhichGpu,
    /// From one that is about to read its functions' signatures.
    WhichKeywords,
    /// From one that has loaded its back end, and offers to leave a template. The answer is a socket.
    CanCopy,
    /// From a Rust worker.
    Ready(Description),
    /// From a Python worker, which leaves the meaning of its options to us.
    Declared {
        routes: Vec<(String, serde_json::Value)>,
        device: Device,
        versions: BTreeMap<String, String>,
        has_default_scale: bool,
        notes: Vec<String>,
    },
    /// The back end could not start, or cannot go on.
    Failed(String),
    /// It could not start for want of a device.
    Absent(String),
    /// The batch has had its `seconds`, and the rest of it is not run.
    Overdue,
    /// The time so far went to a compiler or to the virtual GPU, and does not count as a hang.
    Busy,
    /// Of the call whose answer comes next.
    Inside(Inside),
    /// Followed by the buffer of each returned tensor. A `spoiled` worker must be replaced.
    Ran {
        outcome: Outcome,
        spoiled: bool,
        /// How long a Python worker took over it, and about how much of that was compiling.
        seconds: Option<f64>,
        compiling: Option<f64>,
    },
    /// A byte of an input's buffer changed; one outside it has a position before 0 or past its end.
    Modified { input: usize, byte: i64 },
    /// Answers [`Request::Source`].
    Source(PythonSource),
    /// Answers [`Request::Code`].
    Code(Code),
}

pub fn send(stream: &mut impl Write, message: &impl Serialize, buffers: &[&[u8]]) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let parts = || std::iter::once(json.as_slice()).chain(buffers.iter().copied());
    let lengths = std::iter::once(buffers.len() + 1).chain(parts().map(<[u8]>::len));
    let header: Vec<u8> = lengths.flat_map(|length| (length as u64).to_le_bytes()).collect();
    let mut slices: Vec<_> = std::iter::once(header.as_slice()).chain(parts()).map(IoSlice::new).collect();
    let mut unsent = &mut slices[..];
    while !unsent.is_empty() {
        match stream.write_vectored(unsent)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            sent => IoSlice::advance_slices(&mut unsent, sent),
        }
    }
    Ok(())
}

pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<(T, Vec<Vec<u8>>)> {
    let mut number = || {
        let mut word = [0; 8];
        stream.read_exact(&mut word).map(|()| u64::from_le_bytes(word))
    };
    let count = number()?;
    if !(1..=MAX_PARTS).contains(&count) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it sent something that is not a message"));
    }
    let lengths = (0..count).map(|_| number()).collect::<io::Result<Vec<_>>>()?;
    let read = |length: u64| {
        // The buffer grows as bytes arrive, so a wrong length cannot exhaust memory.
        let mut part = Vec::with_capacity(length.min(1 << 24) as usize);
        let whole = stream.by_ref().take(length).read_to_end(&mut part)? as u64 == length;
        if whole { Ok(part) } else { Err(io::Error::from(io::ErrorKind::UnexpectedEof)) }
    };
    let mut parts = lengths.into_iter().map(read).collect::<io::Result<Vec<_>>>()?;
    let message = serde_json::from_slice(&parts.remove(0))?;
    Ok((message, parts))
}
