//! No text may make the parser, the compiler or a launch panic, hang or touch the host's memory.
#![no_main]

use vgpu::{Arch, Device, Launch, Module};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(module) = Module::parse(bytes.to_vec()) else { return };
    for mut kernel in module.entries().take(2).filter_map(|name| module.kernel(name).ok()) {
        let mut device = Device::new(Arch::Sm89);
        (device.budget, device.schedule.0) = (2000, bytes.len() as u32);
        device.trace_non_finite(bytes.len().is_multiple_of(5));
        let address = device.memory.allocate("data", vec![0x7c; 1024]).to_le_bytes();
        let arguments: Vec<Vec<u8>> =
            kernel.parameter_sizes().map(|size| address.into_iter().cycle().take(size).collect()).collect();
        let arguments: Vec<&[u8]> = arguments.iter().map(Vec::as_slice).collect();
        // Any error is a right answer.
        let _ = device.launch(&mut kernel, Launch::new([2, 1, 1], [64, 1, 1], 1024), &arguments);
        kernel.collect_coverage(&mut Default::default());
    }
});
