//! `mma`: the manual's fragment layouts, and the truncation that has been measured on tensor cores.

use crate::harness::{Random, probe};
use crate::number::{Exact, Float, is_same, two_to};
use vgpu::Arch;

/// K, and the types of A, of B and of the sums.
#[derive(Clone, Copy, Debug)]
struct Shape(usize, &'static str, &'static str, &'static str);

const SHAPES: [Shape; 14] = [
    Shape(8, "f16", "f16", "f32"),
    Shape(16, "f16", "f16", "f32"),
    Shape(8, "f16", "f16", "f16"),
    Shape(16, "f16", "f16", "f16"),
    Shape(8, "bf16", "bf16", "f32"),
    Shape(16, "bf16", "bf16", "f32"),
    Shape(4, "tf32", "tf32", "f32"),
    Shape(8, "tf32", "tf32", "f32"),
    Shape(16, "e4m3", "e4m3", "f32"),
    Shape(32, "e4m3", "e4m3", "f32"),
    Shape(32, "e4m3", "e5m2", "f32"),
    Shape(32, "e5m2", "e4m3", "f32"),
    Shape(32, "e5m2", "e5m2", "f32"),
    Shape(32, "e4m3", "e4m3", "f16"),
];

/// A by rows, B by columns, and C by rows, as bits.
struct Operands([Vec<Vec<u64>>; 3]);

impl Shape {
    fn formats(self) -> [Float; 3] {
        [self.1, self.2, self.3].map(Float::named)
    }

    /// `element` is given which matrix it is for, the line, and the place in the line.
    fn operands(self, mut element: impl FnMut(usize, usize, usize) -> u64) -> Operands {
        Operands([(0, 16, self.0), (1, 8, self.0), (2, 16, 8)].map(|(matrix, lines, length)| {
            (0..lines).map(|line| (0..length).map(|at| element(matrix, line, at)).collect()).collect()
        }))
    }

    /// The line and the place in it of each value in a lane's fragment of a matrix, in order.
    fn layout(self, matrix: usize, lane: usize) -> Vec<(usize, usize)> {
        let (group, member, packed) = (lane / 4, lane % 4, 32 / self.formats()[0].bits() as usize);
        let k = |index: usize, register: usize| member * packed + index % packed + register * 4 * packed;
        match matrix {
            0 => (0..self.0 / 2).map(|i| (group + i / packed % 2 * 8, k(i, i / packed / 2))).collect(),
            1 => (0..self.0 / 4).map(|i| (group, k(i, i / packed))).collect(),
            _ => (0..4).map(|i| (group + i / 2 * 8, 2 * member + i % 2)).collect(),
        }
    }

    /// D, by rows. It is written over C, as in real kernels.
    fn multiply(self, Operands(matrices): &Operands) -> [[f64; 8]; 16] {
        let (Shape(depth, a_type, b_type, sum_type), formats) = (self, self.formats());
        let mut input = vec![0; 32 * 12];
        for (at, words) in input.chunks_mut(4).enumerate() {
            let (lane, matrix) = (at / 3, at % 3);
            for (index, (line, place)) in self.layout(matrix, lane).into_iter().enumerate() {
                let start = index * formats[matrix].bits() as usize;
                words[start / 32] |= (matrices[matrix][line][place] as u32) << (start % 32);
            }
        }
        let registers = |matrix: usize, count: usize| {
            format!("{{{}}}", (0..count).map(|at| format!("%r{}", 4 * matrix + at)).collect::<Vec<_>>().join(", "))
        };
        let [a, b, c] = [0, 1, 2].map(|at| registers(at, self.layout(at, 0).len() * formats[at].bits() as usize / 32));
        let loads = [0, 1, 2].map(|at| format!("ld.global.v4.b32 {}, [%from+{}];", registers(at, 4), 16 * at)).concat();
        let body = format!(
            "{loads} mma.sync.aligned.m16n8k{depth}.row.col.{sum_type}.{a_type}.{b_type}.{sum_type} {c}, {a}, {b}, {c};
            st.global.v4.b32 [%to], {};",
            registers(2, 4),
        );
        let (output, mut product) = (probe(body).arch(Arch::Sm89).words(12).input(input).run(), [[0.0; 8]; 16]);
        for (lane, words) in output.chunks(12).enumerate() {
            for (index, (row, column)) in self.layout(2, lane).into_iter().enumerate() {
                let start = index * formats[2].bits() as usize;
                product[row][column] = formats[2].value((words[start / 32] >> (start % 32)).into());
            }
        }
        product
    }

    /// The definition is given one element's pairs of factors, and its C.
    fn check(self, operands: &Operands, definition: impl Fn(&[(f64, f64)], f64) -> f64) {
        let (product, formats, Operands([a, b, c])) = (self.multiply(operands), self.formats(), operands);
        for (row, column) in (0..16).flat_map(|row| (0..8).map(move |column| (row, column))) {
            let pairs: Vec<_> =
                (0..self.0).map(|k| (formats[0].value(a[row][k]), formats[1].value(b[column][k]))).collect();
            let (value, c) = (product[row][column], formats[2].value(c[row][column]));
            let expected = definition(&pairs, c);
            assert!(
                is_same(value + 0.0, expected + 0.0),
                "{self:?} of {pairs:?}, {c:e} gives {value:e}, not {expected:e}"
            );
        }
    }

    /// Fasi, Higham, Mikaitis and Pranesh's model. A block of products and the sum so far are added in fixed point.
    fn model(self, pairs: &[(f64, f64)], c: f64) -> f64 {
        let [a_format, b_format, sum_format] = self.formats();
        let exponent = |x: f64, format: Float| format.ulp(x).log2() as i32 + format.fraction as i32;
        let (kept, result) = if a_format.bits() == 8 { (13, 13) } else { (24, 23) };
        pairs.chunks(128 / a_format.bits() as usize).fold(c, |sum, block| {
            let plain = plain(block, sum);
            if !plain.is_finite() {
                return plain;
            }
            let products = block.iter().map(|&(a, b)| (a * b, exponent(a, a_format) + exponent(b, b_format)));
            let terms: Vec<_> =
                products.chain([(sum, exponent(sum, sum_format))]).filter(|term| term.0 != 0.0).collect();
            let unit = two_to(terms.iter().map(|term| term.1).max().unwrap_or(0) - kept);
            let total = terms.iter().map(|term| (term.0 / unit) as i128).sum::<i128>() as f64 * unit;
            match self.3 {
                "f16" => sum_format.round(Exact(total, 0.0), "rn"),
                _ if total.abs() >= two_to(128) => total * f64::INFINITY,
                _ => Float { fraction: result, ..sum_format }.round(Exact(total, 0.0), "rz"),
            }
        })
    }
}

fn plain(pairs: &[(f64, f64)], c: f64) -> f64 {
    pairs.iter().fold(c, |sum, (a, b)| sum + a * b)
}

#[test]
fn small_whole_numbers_give_the_exact_product_in_every_layout() {
    let mut random = Random(1);
    for shape in SHAPES {
        shape.check(&shape.operands(|matrix, _, _| shape.formats()[matrix].code(random.below(9) as f64 - 4.0)), plain);
    }
}

#[test]
fn a_nan_or_an_infinity_reaches_only_its_own_row_or_column() {
    let mut random = Random(2);
    for shape in SHAPES {
        let operands = shape.operands(|matrix, line, at| {
            let format = shape.formats()[matrix];
            match (matrix, line, at) {
                (0, 3, 1) | (1, 5, 2) | (2, 0, 0) => format.top() << format.unused,
                (0, 12, 3) | (2, 9, 1) => (1 << format.bits()) - 1,
                _ => format.code(random.below(5) as f64 - 2.0),
            }
        });
        shape.check(&operands, plain);
    }
}

#[test]
fn sums_are_truncated_and_small_terms_lost() {
    // C, the products, and D. Rounding to nearest would give another D in all but the first.
    let cases = [
        (1.0, vec![two_to(-24); 2], 1.0 + two_to(-23)),
        (1.0, vec![two_to(-24); 3], 1.0 + two_to(-23)),
        (-1.0, vec![-two_to(-24); 3], -1.0 - two_to(-23)),
        (1.0, vec![two_to(-25); 4], 1.0),
        (1.0, vec![-two_to(-25); 4], 1.0),
        (two_to(-25), vec![1.0, -1.0], 0.0),
    ];
    for shape in [Shape(16, "f16", "f16", "f32"), Shape(16, "bf16", "bf16", "f32"), Shape(8, "tf32", "tf32", "f32")] {
        for (c, products, expected) in &cases {
            let operands = shape.operands(|matrix, _, k| {
                shape.formats()[matrix].code([products.get(k).unwrap_or(&0.0) * two_to(12), two_to(-12), *c][matrix])
            });
            assert_eq!(shape.multiply(&operands), [[*expected; 8]; 16], "{shape:?} of {products:?} and {c}");
        }
    }
}

#[test]
fn random_operands_give_the_bits_of_the_published_model() {
    let mut random = Random(3);
    for shape in SHAPES {
        // Where the exponents lie, in halves of the bias, and how far they spread.
        for (centre, spread, zeros) in [(2, 1, 0), (2, 6, 1), (2, 14, 6), (0, 3, 2), (1, 12, 2), (3, 2, 4), (2, 255, 4)]
        {
            let operands = shape.operands(|matrix, _, _| {
                let format = shape.formats()[matrix];
                let middle = format.bias() * if matrix == 2 { 2 * centre - 2 } else { centre } / 2;
                let field = (middle + random.below(2 * spread + 1) as i32 - spread as i32).clamp(0, 2 * format.bias());
                let low = format.fraction + format.unused;
                let bits = random.below(2) << (format.bits() - 1) | (field as u64) << low | random.below(1 << low);
                if random.below(8) < zeros { 0 } else { bits }
            });
            shape.check(&operands, |pairs, c| shape.model(pairs, c));
        }
    }
}
