//! Takes the PTX out of a fat binary, the container that nvcc embeds in a program.
//!
//! A container is a header and then entries. Each entry is PTX or machine code for one architecture, and may be
//! compressed. NVIDIA does not document the fields.

use crate::{Arch, Error, Result};
use std::io::Read;

const MAGIC: u64 = 0xba55_ed50;
/// The bytes that [`length`] needs.
pub const HEADER: usize = 16;
const ENTRY_HEADER: usize = 64;
const PTX: u64 = 1;
const LZ4: u64 = 0x2000;
const ZSTD: u64 = 0x8000;
/// LZ4 cannot pack more tightly than this, so a larger claim is false.
const LZ4_RATIO: usize = 256;

fn malformed(at: usize, what: impl std::fmt::Display) -> Error {
    Error::Malformed(format!("fat binary, byte {at}: {what}"))
}

/// A little-endian number of `size` bytes.
fn field(data: &[u8], at: usize, size: usize) -> Result<u64> {
    let bytes = data.get(at..at + size).ok_or_else(|| malformed(data.len(), "it ends inside a header"))?;
    Ok(bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

/// The length of the whole container that starts with these bytes.
pub fn length(header: &[u8]) -> Result<usize> {
    if field(header, 0, 4)? != MAGIC {
        return Err(malformed(0, "it does not start as a fat binary does"));
    }
    if (field(header, 4, 2)?, field(header, 6, 2)?) != (1, HEADER as u64) {
        return Err(malformed(4, "its version is not 1"));
    }
    let rest = u32::try_from(field(header, 8, 8)?).map_err(|_| malformed(8, "its length is over 4 GiB"))?;
    Ok(HEADER + rest as usize)
}

struct Entry<'a> {
    start: usize,
    end: usize,
    is_ptx: bool,
    arch: u64,
    flags: u64,
    payload: &'a [u8],
    packed: usize,
    unpacked: usize,
}

impl Entry<'_> {
    fn read(data: &[u8], start: usize) -> Result<Entry<'_>> {
        let size = |offset, size| field(data, start + offset, size).map(|number| number as usize);
        let header = size(4, 4)?;
        if header < ENTRY_HEADER {
            return Err(malformed(start + 4, format!("an entry's header has only {header} bytes")));
        }
        let end = (start + header).saturating_add(size(8, 8)?);
        let payload = data.get(start + header..end);
        Ok(Entry {
            start,
            end,
            payload: payload.ok_or_else(|| malformed(start + 8, "an entry runs past the container's end"))?,
            is_ptx: field(data, start, 2)? == PTX,
            packed: size(16, 4)?,
            arch: field(data, start + 28, 4)?,
            flags: field(data, start + 40, 8)?,
            unpacked: size(56, 8)?,
        })
    }

    fn text(&self) -> Result<Vec<u8>> {
        if self.flags & (LZ4 | ZSTD) == 0 {
            return Ok(self.payload.to_vec());
        }
        let packed = self.payload.get(..self.packed);
        let packed = packed.ok_or_else(|| malformed(self.start + 16, "the packed text is longer than its entry"))?;
        if self.unpacked > crate::ptx::LARGEST {
            let limit = crate::ptx::LARGEST >> 20;
            return Err(malformed(self.start + 56, format!("the text unpacks to over {limit} MiB")));
        }
        let text = if self.flags & ZSTD != 0 {
            // The buffer grows as text arrives, so a false length costs nothing.
            let mut text = Vec::new();
            zstd::Decoder::with_buffer(packed)
                .and_then(|decoder| decoder.single_frame().take(self.unpacked as u64 + 1).read_to_end(&mut text))
                .map(|_| text)
                .map_err(|error| error.to_string())
        } else {
            let room = self.unpacked.min(packed.len() * LZ4_RATIO);
            lz4_flex::block::decompress(packed, room).map_err(|error| error.to_string())
        };
        match text {
            Ok(text) if text.len() == self.unpacked => Ok(text),
            Ok(_) => Err(malformed(self.start + 56, "the text does not unpack to its stated length")),
            Err(error) => Err(malformed(self.start, format!("the text cannot be unpacked: {error}"))),
        }
    }
}

/// The PTX that a driver would choose: that for the newest architecture up to `arch`.
pub fn ptx(data: &[u8], arch: Arch) -> Result<Vec<u8>> {
    let data = data.get(..length(data)?).ok_or_else(|| malformed(data.len(), "it ends before its stated length"))?;
    let (mut at, mut best) = (HEADER, None::<Entry>);
    while at < data.len() {
        let entry = Entry::read(data, at)?;
        at = entry.end;
        let fits = entry.is_ptx && entry.arch <= arch.number().into();
        if fits && best.as_ref().is_none_or(|best| best.arch < entry.arch) {
            best = Some(entry);
        }
    }
    let lacking = || Error::unsupported(format!("a way to run machine code, and this library has no PTX for {arch}"));
    let mut text = best.ok_or_else(lacking)?.text()?;
    text.truncate(memchr::memchr(0, &text).unwrap_or(text.len()));
    Ok(text)
}
