//! Wraps a few lines of PTX in a kernel, and runs it at every level of vector instructions.

use vgpu::{Arch, Device, Error, Fault, FaultKind, Kernel, Launch, Module, Result, Schedule, Simd};

pub const HEAD: &str = ".version 8.7\n.target sm_80\n.address_size 64\n";

/// A launch of the kernel `probe`. Its body starts with these registers set:
///
/// - `%in` and `%out`: the tensors `input` and `output`, which starts as zeros;
/// - `%t` and `%g`: the thread's number in its block and in the grid;
/// - `%from` and `%to`: the thread's own words of the two tensors.
#[derive(Clone)]
pub struct Probe {
    top: String,
    body: String,
    launch: Launch,
    input: Vec<u32>,
    words: usize,
    arch: Arch,
    schedule: Schedule,
}

/// One warp, with one word of each tensor for each thread.
pub fn probe(body: impl Into<String>) -> Probe {
    Probe {
        top: String::new(),
        body: body.into(),
        launch: Launch::new([1; 3], [32, 1, 1], 0),
        input: (0..32).collect(),
        words: 1,
        arch: Arch::Sm80,
        schedule: Schedule(0),
    }
}

impl Probe {
    /// Declarations that come before the kernel.
    pub fn top(self, top: &str) -> Probe {
        Probe { top: top.into(), ..self }
    }

    pub fn grid(mut self, blocks: u32, threads: u32) -> Probe {
        (self.launch.grid[0], self.launch.block[0]) = (blocks, threads);
        self
    }

    pub fn input(self, input: impl IntoIterator<Item = u32>) -> Probe {
        Probe { input: input.into_iter().collect(), ..self }
    }

    /// How many words each thread has to itself.
    pub fn words(self, words: usize) -> Probe {
        Probe { words, ..self }
    }

    pub fn arch(self, arch: Arch) -> Probe {
        Probe { arch, ..self }
    }

    pub fn schedule(self, schedule: Schedule) -> Probe {
        Probe { schedule, ..self }
    }

    pub fn dynamic_shared(mut self, bytes: u32) -> Probe {
        self.launch.shared_bytes = bytes;
        self
    }

    pub fn text(&self) -> String {
        let Probe { top, body, words, arch, .. } = self;
        let (head, stride) = (HEAD.replace("sm_80", &arch.to_string()), 4 * words);
        format!(
            "{head}.file 1 \"probe.py\"\n{top}
            .visible .entry probe(.param .u64 input, .param .u64 output) {{
                .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %g; .reg .b64 %d<8>, %in, %out, %from, %to;
                ld.param.u64 %in, [input]; ld.param.u64 %out, [output];
                {{
                    .reg .b32 %block, %size; .reg .b64 %offset;
                    mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %size, %ntid.x;
                    mad.lo.u32 %g, %block, %size, %t; mul.wide.u32 %offset, %g, {stride};
                    add.u64 %from, %in, %offset; add.u64 %to, %out, %offset;
                }}
                {body}
                ret;
            }}\n"
        )
    }

    pub fn kernel(&self, simd: Simd) -> Result<Kernel> {
        Module::parse(self.text().into())?.kernel_with("probe", simd)
    }

    /// Gives the output's address.
    pub fn launch_on(&self, device: &mut Device, kernel: &mut Kernel) -> Result<u64> {
        let threads = (self.launch.grid[0] * self.launch.block[0]) as usize;
        let input = device.memory.allocate("input", bytes(&self.input));
        let output = device.memory.allocate("output", vec![0; 4 * self.words * threads]);
        device.launch(kernel, self.launch, &[&input.to_le_bytes(), &output.to_le_bytes()])?;
        Ok(output)
    }

    /// The output or the error, on which all levels must agree.
    pub fn outcome(&self) -> Result<Vec<u32>> {
        let mut outcomes = Simd::available().into_iter().map(|simd| {
            let mut device = Device::new(self.arch);
            (device.schedule, device.budget) = (self.schedule, 20_000);
            let output = self.launch_on(&mut device, &mut self.kernel(simd)?)?;
            Ok(words(device.memory.contents(output).unwrap()))
        });
        let first = outcomes.next().unwrap();
        assert!(outcomes.all(|other| other == first), "the levels of vector instructions disagree on {}", self.body);
        first
    }

    #[track_caller]
    pub fn run(&self) -> Vec<u32> {
        match self.outcome() {
            Ok(output) => output,
            Err(error) => panic!("{error}, in {}", self.body),
        }
    }

    /// Checks each word of the output against a function of its index.
    #[track_caller]
    pub fn gives(&self, expected: impl Fn(u32) -> u32) {
        let output = self.run();
        let expected: Vec<u32> = (0..output.len() as u32).map(expected).collect();
        assert_eq!(output, expected, "{:?} of {}", self.schedule, self.body);
    }

    #[track_caller]
    pub fn always_gives(&self, expected: impl Fn(u32) -> u32) {
        schedules().for_each(|schedule| self.clone().schedule(schedule).gives(&expected));
    }

    #[track_caller]
    pub fn fault(&self, kind: FaultKind) -> Fault {
        match self.outcome() {
            Err(Error::Fault(fault)) if fault.kind == kind => fault,
            other => panic!("expected {kind:?}, not {other:?}, of {}", self.body),
        }
    }
}

/// Each way to order blocks, warps and copies, with a different seed for each.
pub fn schedules() -> impl Iterator<Item = Schedule> {
    (0..16).chain(48..64).map(|ways| Schedule(ways | ways << 6))
}

pub fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

/// SplitMix64, from a seed.
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.bits() % limit
    }

    pub fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.below(from.len() as u64) as usize]
    }

    pub fn words(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.bits() as u32).collect()
    }
}
