//! Reads the wanted tensors, and no others, from safetensors, `.npz` and `torch.save` files.

use super::names::{Names, Role, is_telltale};
use super::raw::{BYTES_PER_ELEMENT, Raw, Stored, element_count};
use super::{Reading, Tensors};
use crate::backend::{last_words, python_command};
use crate::case::{Code, Dtype};
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use ndarray::{ArrayViewD, IxDyn};
use safetensors::tensor::Metadata;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;

const LONGEST_HEADER: u64 = 100 << 20;

/// A file whose tensors can be read one at a time.
trait Archive {
    fn names(&self) -> Vec<String>;
    fn describe(&mut self, name: &str) -> Result<(Stored, Vec<usize>)>;
    fn load(&mut self, name: &str) -> Result<Raw>;
}

/// Reads the tensors that `reading` uses. The format is told by the contents, whatever the file is called.
pub fn read(path: &Path, reading: &Reading, python: &Path) -> Result<Tensors> {
    let (mut start, failed) = (Vec::new(), || format!("cannot read {}", path.display()));
    let mut file = File::open(path).with_context(failed)?;
    (&file).take(512).read_to_end(&mut start).and_then(|_| file.rewind()).with_context(failed)?;
    let tensors = match start.as_slice() {
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Safetensors::open(file).and_then(|file| choose_and_load(file, reading)),
        [b'P', b'K', ..] => match zip::ZipArchive::new(BufReader::new(file)).context("it is truncated or damaged") {
            Ok(zip) if zip.file_names().flatten().all(|it| it.ends_with(".npy")) => choose_and_load(Npz(zip), reading),
            zip => zip.and_then(|_| torch(path, reading, python)),
        },
        [0x80, 2, ..] => torch(path, reading, python),
        [0x80, protocol @ 3..=5, ..] => Err(anyhow!(
            "it is a pickle of protocol {protocol}, which cannot be loaded safely; use torch.save with its defaults"
        )),
        [0x93, b'N', b'U', b'M', ..] => Err(anyhow!("it is a single array; save q, k, v and out with numpy.savez")),
        _ if start.get(257..262) == Some(b"ustar") => Err(anyhow!(
            "it is a tar archive, as PyTorch's oldest files are, and those cannot be loaded safely; save it again"
        )),
        _ => Err(anyhow!("it is not a safetensors, .npz or torch.save file")),
    };
    tensors
        .and_then(|mut tensors| tensors.unpack(reading).map(|()| tensors))
        .with_context(|| path.display().to_string())
}

pub fn read_safetensors(file: File, reading: &Reading) -> Result<Tensors> {
    let mut tensors = choose_and_load(Safetensors::open(file)?, reading)?;
    tensors.unpack(reading).map(|()| tensors)
}

fn choose(mut held: Vec<String>, reading: &Reading) -> Result<Names> {
    held.sort();
    reading.choose(&held.iter().map(String::as_str).collect_vec())
}

fn choose_and_load(file: impl Archive, reading: &Reading) -> Result<Tensors> {
    let names = choose(file.names(), reading)?;
    load(file, names)
}

fn load(mut file: impl Archive, names: Names) -> Result<Tensors> {
    let mut elements = 0;
    for name in names.wanted() {
        elements +=
            file.describe(name).and_then(|(_, shape)| element_count(&shape)).with_context(|| format!("`{name}`"))?;
    }
    crate::case::check_room("it", BYTES_PER_ELEMENT * elements as f64)?;
    let mut load = |name: &String| file.load(name).with_context(|| format!("`{name}`"));
    Ok(Tensors {
        roles: names.roles.iter().map(|(&role, name)| load(name).map(|raw| (role, raw))).try_collect()?,
        outputs: names.outputs.iter().map(load).try_collect()?,
        q_lens: None,
        unused: names.unused,
    })
}

struct Safetensors {
    file: File,
    header: Metadata,
    data_start: u64,
    /// The numbers of each option that the header has as text.
    options: BTreeMap<String, String>,
}

impl Safetensors {
    fn open(file: File) -> Result<Safetensors> {
        let read = || {
            let mut length = [0; 8];
            file.read_exact_at(&mut length, 0)?;
            ensure!(u64::from_le_bytes(length) <= LONGEST_HEADER, "its header is over 100 MiB");
            let mut text = vec![0; u64::from_le_bytes(length) as usize];
            file.read_exact_at(&mut text, 8)?;
            let (header, data_start) = (serde_json::from_slice::<Metadata>(&text)?, 8 + text.len() as u64);
            let is_whole = file.metadata()?.len() == data_start + header.data_len() as u64;
            ensure!(is_whole, "its length is not what its header says");
            Ok((header, data_start))
        };
        let (header, data_start) = read().context("it is truncated or damaged")?;
        let options = header.metadata().iter().flatten().filter(|(name, text)| {
            (Role::of(name).is_some_and(Role::is_option) || is_telltale(name))
                && header.info(name).is_none()
                && !["none", "null", ""].contains(&&*text.to_lowercase())
        });
        let options = options.map(|(name, text)| (name.clone(), text.clone())).collect();
        Ok(Safetensors { file, header, data_start, options })
    }
}

impl Archive for Safetensors {
    fn names(&self) -> Vec<String> {
        self.header.offset_keys().into_iter().chain(self.options.keys().cloned()).collect()
    }

    fn describe(&mut self, name: &str) -> Result<(Stored, Vec<usize>)> {
        use safetensors::Dtype as Theirs;
        let Some(info) = self.header.info(name) else { return Ok((Stored::F64, Vec::new())) };
        let stored = match info.dtype {
            Theirs::F32 => Stored::Float(Dtype::F32),
            Theirs::F16 => Stored::Float(Dtype::F16),
            Theirs::BF16 => Stored::Float(Dtype::Bf16),
            Theirs::F64 => Stored::F64,
            Theirs::BOOL => Stored::Bool,
            Theirs::F8_E4M3 => Stored::Code(Code::E4m3),
            Theirs::F8_E5M2 => Stored::Code(Code::E5m2),
            Theirs::I8 => Stored::Code(Code::Int8),
            Theirs::U8 | Theirs::I16 | Theirs::I32 | Theirs::U32 | Theirs::I64 | Theirs::U64 => {
                Stored::Integer(info.dtype.bitsize() / 8)
            }
            other => bail!("its dtype {other} is not supported"),
        };
        Ok((stored, info.shape.clone()))
    }

    fn load(&mut self, name: &str) -> Result<Raw> {
        let (stored, shape) = self.describe(name)?;
        let Some((start, end)) = self.header.info(name).map(|info| info.data_offsets) else {
            return Raw::from_text(name, self.options.get(name).context("it is missing")?);
        };
        let mut bytes = vec![0; end - start];
        self.file.read_exact_at(&mut bytes, self.data_start + start as u64)?;
        Raw::new(name, stored, shape, &bytes)
    }
}

struct Npz(zip::ZipArchive<BufReader<File>>);

impl Archive for Npz {
    fn names(&self) -> Vec<String> {
        self.0.file_names().flatten().map(|name| name.trim_end_matches(".npy").to_string()).collect()
    }

    fn describe(&mut self, name: &str) -> Result<(Stored, Vec<usize>)> {
        let header = npyz::NpyHeader::from_reader(self.0.by_name(&format!("{name}.npy"))?);
        let header = header.context("NumPy has saved it in a dtype of another library's, or it is damaged")?;
        let stored = match header.dtype().descr().trim_matches('\'') {
            "<f4" => Stored::Float(Dtype::F32),
            "<f2" => Stored::Float(Dtype::F16),
            // NumPy has no bf16 of its own, and saves that of ml_dtypes as two raw bytes.
            "<V2" | "|V2" => Stored::Float(Dtype::Bf16),
            "<f8" => Stored::F64,
            "|b1" => Stored::Bool,
            "|u1" => Stored::Integer(1),
            "|i1" => Stored::Code(Code::Int8),
            "<i2" => Stored::Integer(2),
            "<i4" | "<u4" => Stored::Integer(4),
            "<i8" | "<u8" => Stored::Integer(8),
            "<V1" | "|V1" | "<f1" => bail!("NumPy does not record which fp8 it is; save it as safetensors"),
            "|O" => bail!("it is a pickled Python object, such as a dict or None; save each array under its own name"),
            other => bail!("its dtype {other} is not supported"),
        };
        Ok((stored, header.shape().iter().map(|&size| size as usize).collect()))
    }

    fn load(&mut self, name: &str) -> Result<Raw> {
        let (stored, shape) = self.describe(name)?;
        let (mut entry, mut bytes) = (self.0.by_name(&format!("{name}.npy"))?, Vec::new());
        let header = npyz::NpyHeader::from_reader(&mut entry)?;
        entry.take((element_count(&shape)? * stored.size()) as u64).read_to_end(&mut bytes)?;
        let mut raw = Raw::new(name, stored, shape, &bytes)?;
        if header.order() == npyz::Order::Fortran {
            let reversed = raw.shape.iter().rev().copied().collect_vec();
            raw.values = ArrayViewD::from_shape(IxDyn(&reversed), &raw.values)?.t().iter().copied().collect();
        }
        Ok(raw)
    }
}

/// Only PyTorch can read its pickles. `python/attnfuzz/capture.py` lists the names, and converts those that we choose.
fn torch(path: &Path, reading: &Reading, python: &Path) -> Result<Tensors> {
    let (converted, errors) = (tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?);
    let mut command = python_command(python, "capture")?;
    command.arg(path).arg(converted.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.reopen()?);
    let mut child = command.spawn()?;
    let lines = child.stdout.take().map(|output| BufReader::new(output).lines().map_while(Result::ok));
    // Whatever else PyTorch may print is passed over.
    let held = lines.into_iter().flatten().find_map(|line| serde_json::from_str::<Vec<String>>(&line).ok());
    let names = held.map(|held| choose(held, reading));
    if let (Some(mut input), Some(Ok(names))) = (child.stdin.take(), &names) {
        // If Python has gone, its last words say why.
        let _ = writeln!(input, "{}", serde_json::json!(names.wanted().collect_vec()));
    }
    let status = child.wait()?;
    match names.transpose()? {
        Some(names) if status.success() => load(Safetensors::open(converted.reopen()?)?, names),
        _ => bail!(last_words(&std::fs::read(errors.path())?, status)),
    }
}
