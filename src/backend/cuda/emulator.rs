//! Builds a kernel file against `kernels/emulator.h` and runs it on the CPU.
#![allow(unsafe_code)]

use super::KernelFile;
use super::host::{Machine, NO_ROOM};
use super::params::{Launch, Params};
use crate::backend::Device;
use crate::backend::isolated::OUTSIDE_BUFFERS;
use crate::case::Dtype;
use crate::files;
use anyhow::{Context, Result, bail, ensure};
use libloading::Library;
use memmap2::MmapMut;
use rayon::prelude::*;
use signal_hook::consts::SIGFPE;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

const PRELUDE: &str = concat!("#line 1 \"emulator.h\"\n", include_str!("../../../kernels/emulator.h"));
const TRAP: &str = include_str!("../../../kernels/trap.cpp");
/// Inaccessible memory after each buffer: enough for a whole stray tile to land in.
const GUARD: usize = 1 << 20;

/// The emulator keeps its threads in statics, and two back ends may have loaded the same library.
static RUNNING: Mutex<()> = Mutex::new(());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compiler {
    /// `$CXX`, or else `c++`.
    Plain,
    /// clang, with the instrumentation that feeds libFuzzer.
    Coverage,
}

impl Compiler {
    fn program(self) -> Result<PathBuf> {
        let name = match self {
            Compiler::Plain => std::env::var_os("CXX").unwrap_or("c++".into()),
            Compiler::Coverage => "clang++".into(),
        };
        which::which(&name).with_context(|| {
            format!(
                "the emulator needs the C++ compiler `{}`; install one (apt install g++) or name it in CXX",
                name.display()
            )
        })
    }

    pub fn is_installed(self) -> bool {
        self.program().is_ok()
    }

    fn flags(self) -> Vec<&'static str> {
        let mut flags =
            vec!["-x", "c++", "-std=c++17", "-O2", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-fno-math-errno"];
        // Results must not depend on whether the CPU fuses, nor a kernel bind to libc's `mix` or `merge`.
        flags.extend(["-ffp-contract=off", "-fno-semantic-interposition", "-U_FORTIFY_SOURCE", "-fno-stack-protector"]);
        #[cfg(target_arch = "x86_64")]
        flags.extend(is_x86_feature_detected!("avx2").then_some("-mavx2"));
        if self == Compiler::Coverage {
            // Not all of -fsanitize=fuzzer-no-link: fibers would confuse its stack-depth probe, and tracing
            // comparisons is slow and of no use, since sizes are not in the input's bytes as they are.
            flags.push("-fsanitize-coverage=inline-8bit-counters,pc-table");
        }
        flags
    }

    /// Returns the path of a shared library, from the cache if this has been built before.
    fn build(self, file: &KernelFile, dtype: Dtype) -> Result<PathBuf> {
        let (program, flags, source) = (self.program()?, self.flags(), file.source(dtype, PRELUDE));
        let texts = [std::env::consts::ARCH, &source, TRAP].into_iter().chain(flags.iter().copied());
        let key = std::iter::once(program.as_os_str().as_encoded_bytes()).chain(texts.map(str::as_bytes));
        let library = files::cache()?.join(format!("kernel-{}.so", files::digest(key)));
        if library.exists() {
            return Ok(library);
        }
        let folder = tempfile::tempdir_in(files::cache()?)?;
        let [input, trap, output] = ["kernel.cpp", "trap.cpp", "kernel.so"].map(|name| folder.path().join(name));
        files::write(&input, source.as_bytes())?;
        files::write(&trap, TRAP.as_bytes())?;
        let built = Command::new(&program).args(flags).args([input, trap]).arg("-o").arg(&output).output();
        let built = built.with_context(|| format!("cannot run the compiler `{}`", program.display()))?;
        if !built.status.success() {
            let log = String::from_utf8_lossy(&built.stderr);
            bail!(
                "the compiler `{}` failed on {}:\n{}",
                program.display(),
                file.name,
                itertools::join(log.lines().take(20), "\n")
            );
        }
        std::fs::rename(output, &library)?;
        Ok(library)
    }
}

/// Memory that ends at a guard, with the current contents placed against that end.
struct Slot {
    map: MmapMut,
    used: usize,
}

impl Slot {
    fn new(capacity: usize) -> Result<Slot> {
        let capacity = capacity.next_multiple_of(1 << 16);
        let mut map = MmapMut::map_anon(capacity + GUARD)?;
        let guard = map[capacity..].as_mut_ptr().cast();
        // SAFETY: the range is page-aligned and lies in a mapping that we own, and `contents` never reaches it.
        unsafe { rustix::mm::mprotect(guard, GUARD, rustix::mm::MprotectFlags::empty())? };
        Ok(Slot { map, used: 0 })
    }

    fn capacity(&self) -> usize {
        self.map.len() - GUARD
    }

    fn contents(&mut self) -> &mut [u8] {
        let end = self.capacity();
        &mut self.map[end - self.used..end]
    }
}

pub(super) struct Emulator {
    libraries: BTreeMap<Dtype, Library>,
    slots: BTreeMap<usize, Slot>,
    /// A case has at most one tensor whose slabs lie far apart.
    far: Option<MmapMut>,
}

impl Emulator {
    pub fn new(file: &KernelFile, compiler: Compiler) -> Result<Emulator> {
        let load = |dtype: Dtype| {
            let path = compiler.build(file, dtype)?;
            // SAFETY: we built this library from the kernel under test, whose code the user has asked us to run.
            let library =
                unsafe { Library::new(&path) }.with_context(|| format!("cannot load the compiled {}", file.name))?;
            for kernel in file.kernels.iter().map(String::as_str).chain(["plan"]) {
                // SAFETY: the symbol is only looked up, not used.
                let found = unsafe { library.get::<*const c_void>(kernel) }.is_ok();
                ensure!(found, "{} has no `extern \"C\" __global__ void {kernel}(Params)`", file.name);
            }
            Ok((dtype, library))
        };
        // libFuzzer's counters must be registered from one thread.
        let libraries = match compiler {
            Compiler::Plain => file.dtypes().into_par_iter().map(load).collect::<Result<_>>()?,
            Compiler::Coverage => file.dtypes().into_iter().map(load).collect::<Result<_>>()?,
        };
        Ok(Emulator { libraries, slots: BTreeMap::new(), far: None })
    }
}

impl Machine for Emulator {
    const GUARDED: bool = true;

    fn device(&self) -> Device {
        Device::Emulated
    }

    fn upload(&mut self, slot: usize, bytes: &[u8]) -> Result<u64> {
        let mut memory = match self.slots.remove(&slot) {
            Some(memory) if (bytes.len()..=bytes.len() + (4 << 20)).contains(&memory.capacity()) => memory,
            _ => Slot::new(bytes.len())?,
        };
        memory.used = bytes.len();
        memory.contents().copy_from_slice(bytes);
        let address = memory.contents().as_mut_ptr().expose_provenance() as u64;
        self.slots.insert(slot, memory);
        Ok(address)
    }

    fn upload_apart(&mut self, _: usize, slabs: std::slice::Chunks<u8>, pitch: usize) -> Result<u64> {
        // An offset that wraps to a negative one lands in the zeros before the data.
        const LEAD: usize = 4 << 31;
        self.far = None;
        let map = self.far.insert(
            memmap2::MmapOptions::new()
                .len(LEAD + pitch * slabs.len())
                .no_reserve_swap()
                .map_anon()
                .context(NO_ROOM)?,
        );
        // A huge page for each slab would cost gigabytes. A system that has none refuses the advice.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::NoHugePage);
        slabs.enumerate().for_each(|(index, slab)| map[LEAD + index * pitch..][..slab.len()].copy_from_slice(slab));
        Ok((map.as_mut_ptr().expose_provenance() + LEAD) as u64)
    }

    fn download(&mut self, slot: usize) -> Result<Vec<u8>> {
        Ok(self.slots.get_mut(&slot).context("nothing was uploaded to this slot")?.contents().to_vec())
    }

    fn launch(&mut self, dtype: Dtype, kernel: &str, launch: &Launch, params: &Params) -> Result<()> {
        type Trap = unsafe extern "C" fn(*const c_void, *const c_void, *const Params, *const Launch) -> c_int;
        let library = self.libraries.get(&dtype).with_context(|| format!("the file was not built for {dtype}"))?;
        let _alone = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: `trap.cpp` defines the function with this signature, `Params` points into live slots,
        // and the launch is within the emulator's limits. A faulty kernel can still corrupt this process,
        // which is why the command runs it in a worker.
        let stopped_by = unsafe {
            let address = |name: &str| library.get::<*const c_void>(name).map(|symbol| *symbol);
            library.get::<Trap>("attnfuzz_trap")?(address("attnfuzz_launch")?, address(kernel)?, params, launch)
        };
        match stopped_by {
            0 => Ok(()),
            SIGFPE => bail!("an integer division by zero"),
            _ => bail!(OUTSIDE_BUFFERS),
        }
    }
}
