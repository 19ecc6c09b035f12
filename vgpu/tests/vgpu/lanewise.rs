//! Runs an instruction that works lane by lane on edge values and random ones, a case for each thread.

use crate::harness::{Random, probe};
use crate::number::{Float, is_same, mask, values_in, whole, width};
use vgpu::Arch;

pub type Case = [u64; 4];

const RANDOM_CASES: usize = 256;

/// The type `count` is a u32 that is a shift or the length of a field.
fn edges(ty: &str) -> Vec<u64> {
    let Some(float) = Float::of(ty) else {
        let (all, half) = (mask(width(ty)), width(ty) / 2);
        return match ty {
            "pred" => vec![0, 1],
            "count" => vec![0, 1, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 260, 1 << 31, all],
            _ => vec![0, 1, 2, 7, mask(half), 1 << half, all / 2, all / 2 + 1, all / 2 + 2, all - 6, all - 1, all],
        };
    };
    let (one, normal) = (float.code(1.0), 1 << float.fraction);
    let sizes = [0, 1, normal - 1, normal, one, one + 1, float.top() - 1, float.top(), mask(float.bits() - 1)];
    let codes: Vec<u64> = sizes.into_iter().flat_map(|size| [size, size | 1 << (float.bits() - 1)]).collect();
    let upper = |at: usize| if values_in(ty) == 2 { codes[(at * 5 + 3) % codes.len()] << float.bits() } else { 0 };
    (0..codes.len()).map(|at| codes[at] | upper(at)).collect()
}

/// Most floats are near enough to 1 for sums to round, and many end in zeros, which makes ties.
fn drawn(ty: &str, random: &mut Random) -> u64 {
    let bits = match (Float::of(ty), random.below(4)) {
        _ if ty == "count" => random.below(70),
        (_, 0) => random.bits(),
        (None, 1) => random.bits() << random.below(width(ty).into()),
        (None, 2) => (random.bits() & mask(width(ty))) >> random.below(width(ty).into()),
        (None, _) => (random.bits() >> random.below(64)).wrapping_neg(),
        (Some(float), style) => (0..values_in(ty)).fold(0, |packed: u64, _| {
            let reach = (float.bias() as u64).min(if style == 1 { 66 } else { 4 });
            let field = float.bias() as u64 - reach + random.below(2 * reach + 1);
            let fraction = random.bits() << random.below(float.fraction.into()) & mask(float.fraction);
            packed.unbounded_shl(float.bits())
                | (random.below(2) << float.exponent | field) << float.fraction
                | fraction
        }),
    };
    bits & mask(width(ty))
}

/// Every pair of edges in the first two operands, then edges and random values mixed.
pub fn cases(types: &[&str]) -> Vec<Case> {
    let (mut random, edges) = (Random(7), types.iter().map(|ty| edges(ty)).collect::<Vec<_>>());
    let pairs: usize = edges.iter().take(2).map(Vec::len).product();
    let case = |index: usize| {
        let mut case = [0; 4];
        for (at, (ty, own)) in types.iter().zip(&edges).enumerate() {
            case[at] = match at {
                0 if index < pairs => own[index % own.len()],
                1 if index < pairs => own[index / edges[0].len()],
                _ if random.below(if index < pairs { 2 } else { 8 }) == 0 => random.pick(own),
                _ => drawn(ty, &mut random),
            };
        }
        case
    };
    (0..pairs + RANDOM_CASES).map(case).collect()
}

fn register(ty: &str, number: usize) -> String {
    let prefix = match width(ty) {
        1 => "p",
        8 | 16 => "h",
        32 => "r",
        _ => "d",
    };
    format!("%{prefix}{number}")
}

fn load(ty: &str, number: usize) -> String {
    let (register, at) = (register(ty, number), 8 * number);
    match width(ty) {
        1 => format!("ld.global.b32 %r9, [%from+{at}]; setp.ne.b32 {register}, %r9, 0;"),
        // The other half of the word must not show in the result.
        8 | 16 => {
            format!("ld.global.b32 %r9, [%from+{at}]; or.b32 %r9, %r9, 0xa5a50000; mov.b32 {{{register}, _}}, %r9;")
        }
        width => format!("ld.global.b{width} {register}, [%from+{at}];"),
    }
}

fn store(ty: &str, number: usize, at: usize) -> String {
    match width(ty) {
        1 => format!("selp.b32 %r9, 1, 0, %p{number}; st.global.b32 [%to+{at}], %r9;"),
        width => format!("st.global.b{width} [%to+{at}], {};", register(ty, number)),
    }
}

/// The results of `name d, a, b...`. A name with `$` is a whole template, in which `$0` is the result and `$?` may mark
/// the place for a guard.
///
/// It then runs again under a guard, into its first operand if that fits. Only the guard's lanes may change.
pub fn evaluate(name: &str, to: &str, from: &[&str], cases: &[Case]) -> Vec<u64> {
    let places: Vec<String> = (0..=from.len()).map(|at| format!("${at}")).collect();
    let template = if name.contains('$') { name.to_string() } else { format!("{name} {}", places.join(", ")) };
    let with_operands =
        (0..from.len()).fold(template, |text, at| text.replace(&places[at + 1], &register(from[at], at)));
    let statement = if name.contains("$?") { with_operands } else { format!("$? {with_operands};") };
    let into = |number, guard| statement.replace("$0", &register(to, number)).replace("$?", guard);
    let loads: String = from.iter().enumerate().map(|(at, ty)| load(ty, at)).collect();
    let reload = if register(to, 0) == register(from[0], 0) { String::new() } else { load(to, 0) };
    let body = format!(
        "{loads} {} {} {reload} and.b32 %r9, %t, 5; setp.eq.u32 %p7, %r9, 0; {} {}",
        into(4, ""),
        store(to, 4, 0),
        into(0, "@!%p7"),
        store(to, 0, 8),
    );
    let mut input: Vec<u32> = cases.iter().flatten().flat_map(|&bits| [bits as u32, (bits >> 32) as u32]).collect();
    let blocks = cases.len().div_ceil(64);
    input.resize(blocks * 64 * 8, 0);
    let arch = if name.contains("e4m3") || name.contains("e5m2") { Arch::Sm89 } else { Arch::Sm80 };
    let output = probe(body).arch(arch).grid(blocks as u32, 64).words(8).input(input).run();
    let results = cases.iter().zip(output.chunks(8)).enumerate().map(|(thread, (case, words))| {
        let [result, guarded] = [0, 2].map(|at| u64::from(words[at]) | u64::from(words[at + 1]) << 32);
        let before = if to == "pred" { u64::from(case[0] as u32 != 0) } else { case[0] & mask(width(to)) };
        assert_eq!(guarded, if thread & 5 == 0 { before } else { result }, "{name} under a guard, of {case:x?}");
        result
    });
    results.collect()
}

/// The definition gives `None` where the manual leaves the result open.
pub fn check_bits(name: &str, to: &str, from: &[&str], definition: impl Fn(Case) -> Option<u64>) {
    let cases = cases(from);
    for (&case, result) in cases.iter().zip(evaluate(name, to, from, &cases)) {
        let expected = definition(case).map_or(result, |bits| bits & mask(width(to)));
        assert!(result == expected, "{name} of {case:x?} gives {result:x}, not {expected:x}");
    }
}

pub fn check_whole(name: &str, to: &str, from: &[&str], definition: impl Fn([i128; 4]) -> i128) {
    check_bits(name, to, from, |case| {
        Some(definition(std::array::from_fn(|at| from.get(at).map_or(0, |ty| whole(ty, case[at])))) as u64)
    });
}

/// The definition is given a case, and which half of a packed result to define.
pub fn check_values(name: &str, to: &str, from: &[&str], cases: &[Case], definition: impl Fn(Case, u32) -> f64) {
    let float = Float::named(to);
    for (&case, result) in cases.iter().zip(evaluate(name, to, from, cases)) {
        for half in 0..values_in(to) {
            let (value, expected) = (float.value(result >> (half * float.bits())), definition(case, half));
            assert!(is_same(value, expected), "{name} of {case:x?} gives {value:e}, not {expected:e}, in half {half}");
        }
    }
}

/// For an instruction whose operands and result all have one type.
pub fn check_float(name: &str, ty: &str, operands: usize, definition: impl Fn([f64; 4]) -> f64) {
    let (float, from) = (Float::named(ty), &[ty; 3][..operands]);
    check_values(name, ty, from, &cases(from), |case, half| {
        definition(case.map(|bits| float.value(bits >> (half * float.bits()))))
    });
}
