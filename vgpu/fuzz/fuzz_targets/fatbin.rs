//! No bytes may make the reader of fat binaries panic, hang or exhaust memory.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for arch in vgpu::Arch::ALL {
        // Any error is a right answer.
        let _ = vgpu::fatbin::ptx(bytes, arch);
    }
});
