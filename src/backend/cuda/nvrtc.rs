//! Compiles a kernel file with NVRTC, and keeps the result in the cache.
#![allow(unsafe_code)]

use super::{KernelFile, Toolkit};
use crate::case::Dtype;
use crate::files;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use libloading::Library;
use std::ffi::{CString, c_char, c_int};

type Program = usize;
type Strings = *const *const c_char;

#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// For the virtual GPU, with line numbers.
    Ptx(vgpu::Arch),
    /// Machine code for one architecture, such as 90. PTX would not do: a driver refuses PTX newer than itself.
    Cubin(i32),
}

impl Toolkit {
    pub fn compile(&self, file: &KernelFile, dtype: Dtype, target: Target) -> Result<Vec<u8>> {
        let (product, mut options) = match target {
            Target::Ptx(arch) => ("PTX", vec![format!("-arch=compute_{}", arch.number()), "-lineinfo".into()]),
            Target::Cubin(number) => ("CUBIN", vec![format!("-arch=sm_{number}")]),
        };
        options.push("-std=c++17".to_string());
        options.extend(self.header_folders.iter().map(|folder| format!("-I{}", folder.display())));
        let source = file.source(dtype);
        let compiler = format!("{:?}", (&self.nvrtc, self.nvrtc.metadata()?.modified()?));
        // A file's own headers are passed as text, so that each one is a part of the cache's key.
        let texts = [&compiler, &source].into_iter().chain(&options).chain(file.headers.values());
        let cached = files::cache()?.join(format!("kernel-{}", files::digest(texts.map(String::as_bytes))));
        if let Ok(compiled) = std::fs::read(&cached) {
            return Ok(compiled);
        }
        let mut compiled = self.run(file, &source, &options, product)?;
        if let Target::Ptx(_) = target {
            // NVRTC puts the current folder before each file's name, and the cache is shared between folders.
            let prefix = format!("\"{}", std::env::current_dir()?.join("").display());
            compiled = String::from_utf8_lossy(&compiled).replace(&prefix, "\"").into_bytes();
        }
        files::write(&cached, &compiled)?;
        Ok(compiled)
    }

    fn run(&self, file: &KernelFile, source: &str, options: &[String], product: &str) -> Result<Vec<u8>> {
        let source = CString::new(source).with_context(|| format!("{} holds a NUL byte", file.name))?;
        let [names, headers, options] =
            [CStrings::new(file.headers.keys())?, CStrings::new(file.headers.values())?, CStrings::new(options)?];
        let failed = || format!("cannot load {}", self.nvrtc.display());
        // SAFETY: these are NVIDIA's libraries, and each function has the type that `nvrtc.h` gives it. The strings
        // outlive the program, and each buffer has the size that NVRTC asks for.
        unsafe {
            // They stay loaded, for the other threads and files.
            std::mem::forget(self.builtins.as_ref().map(|builtins| Library::new(builtins)));
            let nvrtc = &*Box::leak(Box::new(Library::new(&self.nvrtc).with_context(failed)?));
            type Create =
                unsafe extern "C" fn(&mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
            let create = nvrtc.get::<Create>("nvrtcCreateProgram").with_context(failed)?;
            let compile = nvrtc.get::<unsafe extern "C" fn(Program, c_int, Strings) -> c_int>("nvrtcCompileProgram")?;
            let destroy = nvrtc.get::<unsafe extern "C" fn(&mut Program) -> c_int>("nvrtcDestroyProgram")?;
            let read = |program: Program, what: &str| -> Result<Vec<u8>> {
                let size_of = nvrtc.get::<unsafe extern "C" fn(Program, &mut usize)>(&format!("nvrtcGet{what}Size"))?;
                let copy = nvrtc.get::<unsafe extern "C" fn(Program, *mut u8)>(&format!("nvrtcGet{what}"))?;
                let mut size = 0;
                size_of(program, &mut size);
                let mut bytes = vec![0; size];
                copy(program, bytes.as_mut_ptr());
                bytes.truncate(size.saturating_sub(usize::from(what != "CUBIN")));
                Ok(bytes)
            };
            let (mut program, name) = (0, c"/attnfuzz".as_ptr());
            let created = create(&mut program, source.as_ptr(), name, names.count(), headers.start(), names.start());
            ensure!(created == 0, "NVRTC did not start (error {created})");
            let has_compiled = compile(program, options.count(), options.start()) == 0;
            let output = read(program, if has_compiled { product } else { "ProgramLog" });
            destroy(&mut program);
            if !has_compiled {
                bail!("NVRTC failed on {}:\n{}", file.name, complaint(&String::from_utf8_lossy(&output?)));
            }
            output
        }
    }
}

fn complaint(log: &str) -> String {
    let hint = log.contains("cannot open source file").then_some(
        "NVRTC has no C++ library. CUDA's own headers come with its toolkit, or with: pip install nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl",
    );
    let for_old_cards =
        "NVRTC 13 has dropped the cards before sm_75. Use an older one: pip install nvidia-cuda-nvrtc-cu12";
    let hint = hint.or(log.contains("--gpu-architecture").then_some(for_old_cards));
    log.lines().filter(|line| !line.is_empty()).take(20).chain(hint).join("\n")
}

/// A C array of strings.
struct CStrings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<CStrings> {
        let owned = texts.into_iter().map(|text| CString::new(text.as_str()));
        let owned: Vec<CString> = owned.try_collect().context("a header holds a NUL byte")?;
        Ok(CStrings { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn start(&self) -> Strings {
        self.pointers.as_ptr()
    }
}
