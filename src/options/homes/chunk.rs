//! A row sees only the keys of its own chunk, as in Llama 4's local layers.

use super::mask::masked;
use super::offset::refusal_if_misplaced;
use super::terms::*;
use ChunkRule::*;
use itertools::Itertools;

const PERCENT_CHUNKED: usize = 35;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::Chunk, Form::Plain, &["attention_chunk", "attention_chunk_size"])],
    draw: &[(Stage::Edges, draw)],
    regrow: Some(|dice, _, case| case.chunk = case.chunk.map(|_| dice.between(1, 2.max(case.shape().kv_len / 2)))),
    validate: Some(validate),
    refusal: Some(|case, limits| refusal_if_misplaced(Feature::Chunk, case, limits)),
    restore: None,
    lower: Some(|case, _, options| options.chunk = case.chunk),
    complexity: Some(|case| Complexity::of_numbers(case.chunk.map(|size| size as u64))),
    simpler: &[(Pass::Numbers, |case, _| below(chunk_size(case)).skip(1).map(|size| with_size(case, size)).collect())],
    shown: |case| Vec::from_iter(case.chunk.map(|size| format!("chunks of {size}"))),
    script: &[(Feature::Chunk, |case| format!("visible &= key // {0} == position // {0}", chunk_size(case)))],
    rules: || {
        let unusual = [ChunkFromFirstQuery, ChunkFromFirstKey, ChunkSlides, ChunkLooksBack];
        [Rank::OfAnEdge.of([ChunkIgnored]), Rank::Unusual.of(unusual)].concat()
    },
};

pub const CHUNK: FeatureDefinition = FeatureDefinition {
    phrase: "chunks",
    is_in: |case| case.chunk.is_some(),
    intake: Intake::Keyword(Keyword::Chunk),
    remove: Some(|case| case.chunk = None),
    roles: &[Counted, Essential, Arranges, EMPTIES, Blames(Cause::Chunk)],
};

pub const FITTED: ParameterDefinition = ParameterDefinition {
    cause: Cause::Chunk,
    is_set_in: CHUNK.is_in,
    may_be_unstated: false,
    fitting: Fitting::Integer(
        |case, position| [chunk_size(case) as i64, position.max(0) + case.shape().kv_len as i64],
        |case, size| case.chunk = Some(size.max(1) as usize),
    ),
    sentence: |told| {
        behaves("The chunk size is misread", [told.given, told.changed].map(|it| chunk_size(it).to_string()))
    },
};

fn chunk_size(case: &Case) -> usize {
    case.chunk.unwrap_or(0)
}

fn with_size(case: &Case, size: usize) -> Case {
    Case { chunk: Some(size), ..case.clone() }
}

fn draw(draw: &mut Draw, case: &mut Case) {
    if draw.knows_rows(case) && draw.wants(Feature::Chunk, PERCENT_CHUNKED) {
        let dice = &mut *draw.dice;
        case.chunk = Some(one_of!(dice,
            30 => dice.between(1, 4),
            35 => dice.between(1, case.shape().kv_len),
            20 => dice.pick(&TILES[..3]),
            15 => dice.beside_one_of(&TILES),
        ));
    }
}

fn validate(case: &Case) -> Result<()> {
    let size = case.chunk.unwrap_or(1);
    ensure!((1..=MAX_POSITION as usize).contains(&size), "a chunk must have from 1 to 2^29 keys, not {size}");
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChunkRule {
    ChunkIgnored,
    ChunkFromFirstQuery,
    ChunkFromFirstKey,
    ChunkSlides,
    ChunkLooksBack,
}

/// Whether a back end shows a key to a row at some position, given the chunk size and their sequence.
type Shows = fn(i64, i64, i64, Sequence) -> bool;

impl ChunkRule {
    pub fn entry(self) -> Entry {
        let (sentence, shows): (_, Shows) = match self {
            ChunkIgnored => {
                let unchunked = |case: &Case| Some(Case { chunk: None, ..case.clone() });
                return Entry::changing(
                    Cause::Chunk,
                    "The chunks are ignored: rows see the keys of others.",
                    unchunked,
                );
            }
            ChunkFromFirstQuery => (
                "Chunks are counted from the first query, where they should be counted from key 0.",
                |key, row, size, s| (key - s.q_offset).div_euclid(size) == (row - s.q_offset).div_euclid(size),
            ),
            ChunkFromFirstKey => (
                "Chunks are counted from the end of the left padding, where they should be counted from key 0.",
                |key, row, size, s| [key, row].map(|at| (at - s.kv_start as i64).div_euclid(size)).iter().all_equal(),
            ),
            ChunkSlides => ("The chunk slides with the row, as a window does.", |key, row, size, _| {
                row - key < size && key / size <= row.div_euclid(size)
            }),
            ChunkLooksBack => ("A row sees the chunk before its own as well.", |key, row, size, _| {
                (0..=1).contains(&(row.div_euclid(size) - key / size))
            }),
        };
        Entry::changing(Cause::Chunk, sentence, move |case| {
            let (size, opened) = (case.chunk? as i64, Case { chunk: None, ..case.clone() });
            masked(&opened, |b, row, key| {
                shows(key as i64, row as i64 + case.sequences[b].q_offset, size, case.sequences[b])
            })
        })
    }
}
