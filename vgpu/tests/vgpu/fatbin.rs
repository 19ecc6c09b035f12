//! Taking PTX out of fat binaries, whole and damaged.

use crate::allocator::within_mebibytes;
use crate::harness::{Random, probe};
use vgpu::{Arch, Error, fatbin};

#[derive(Clone, Copy, Debug)]
enum Packing {
    Plain = 0,
    Lz4 = 0x2000,
    Zstd = 0x8000,
}

const PACKINGS: [Packing; 3] = [Packing::Plain, Packing::Lz4, Packing::Zstd];
const PTX: u64 = 1;
const MACHINE_CODE: u64 = 2;

fn put(data: &mut [u8], at: usize, size: usize, number: u64) {
    data[at..at + size].copy_from_slice(&number.to_le_bytes()[..size]);
}

/// As nvcc writes one: a header of 80 bytes, and a payload that ends with a zero and is padded to 8 bytes.
fn entry(kind: u64, arch: u64, packing: Packing, text: &[u8]) -> Vec<u8> {
    let text = [text, &[0]].concat();
    let packed = match packing {
        Packing::Plain => text.clone(),
        Packing::Lz4 => lz4_flex::block::compress(&text),
        Packing::Zstd => zstd::bulk::compress(&text, 1).unwrap(),
    };
    let (mut entry, padded) = ([&[0; 80], &packed[..]].concat(), packed.len().next_multiple_of(8));
    entry.resize(80 + padded, 0);
    for (at, size, number) in
        [(0, 2, kind), (4, 4, 80), (8, 8, padded as u64), (28, 4, arch), (40, 8, 0x11 | packing as u64)]
    {
        put(&mut entry, at, size, number);
    }
    if !matches!(packing, Packing::Plain) {
        put(&mut entry, 16, 4, packed.len() as u64);
        put(&mut entry, 56, 8, text.len() as u64);
    }
    entry
}

fn container(entries: &[Vec<u8>]) -> Vec<u8> {
    let entries = entries.concat();
    [&[0x50, 0xed, 0x55, 0xba, 1, 0, 16, 0], &(entries.len() as u64).to_le_bytes(), &entries[..]].concat()
}

fn sample(packing: Packing) -> Vec<u8> {
    container(&[entry(PTX, 80, packing, probe("").text().as_bytes())])
}

#[track_caller]
fn complaint(data: &[u8]) -> String {
    match within_mebibytes(1, || fatbin::ptx(data, Arch::Sm80)) {
        Err(Error::Malformed(what)) if what.starts_with("fat binary, byte ") => what,
        other => panic!("{:?}", other.map(|text| text.len())),
    }
}

#[test]
fn the_text_comes_out_however_it_was_packed() {
    for packing in PACKINGS {
        let data = sample(packing);
        assert_eq!(fatbin::length(&data[..fatbin::HEADER]), Ok(data.len()));
        let followed = [&data[..], b"whatever comes next in the program"].concat();
        assert_eq!(fatbin::ptx(&followed, Arch::Sm80), Ok(probe("").text().into()), "{packing:?}");
        let blank = vec![b' '; 1 << 20];
        assert!(fatbin::ptx(&container(&[entry(PTX, 80, packing, &blank)]), Arch::Sm80) == Ok(blank), "{packing:?}");
    }
}

#[test]
fn the_newest_ptx_that_the_card_can_run_is_chosen() {
    let entries = [(PTX, 75), (MACHINE_CODE, 89), (PTX, 90), (PTX, 86), (PTX, 80), (MACHINE_CODE, 80), (PTX, 70)]
        .map(|(kind, arch)| entry(kind, arch, Packing::Lz4, format!("{kind} {arch}").as_bytes()));
    assert_eq!(
        [Arch::Sm80, Arch::Sm89].map(|arch| fatbin::ptx(&container(&entries), arch).unwrap()),
        [b"1 80", b"1 86"]
    );
    for entries in [&entries[1..3], &[]] {
        let outcome = fatbin::ptx(&container(entries), Arch::Sm89);
        assert!(matches!(&outcome, Err(Error::Unsupported(what)) if what.contains("no PTX for sm_89")), "{outcome:?}");
    }
}

#[test]
fn every_truncation_is_refused_even_if_the_header_agrees() {
    for data in PACKINGS.map(sample) {
        for length in 0..data.len() {
            assert!(complaint(&data[..length]).contains(&format!("byte {length}:")));
            if length > fatbin::HEADER {
                complaint(&container(&[data[fatbin::HEADER..length].to_vec()]));
            }
        }
    }
}

#[test]
fn a_false_field_is_named_by_its_place_and_costs_no_memory() {
    for packing in [Packing::Lz4, Packing::Zstd] {
        for (at, size, number, what) in [
            (0, 4, 0x464c_457f, "does not start as a fat binary"),
            (4, 2, 2, "version"),
            (8, 8, u64::MAX, "over 4 GiB"),
            (20, 4, 0, "only 0 bytes"),
            (24, 8, u64::MAX, "past the container's end"),
            (32, 4, u64::MAX, "longer than its entry"),
            (72, 8, u64::MAX, "over 256 MiB"),
            (72, 8, 255 << 20, "stated length"),
        ] {
            let mut data = sample(packing);
            put(&mut data, at, size, number);
            let complaint = complaint(&data);
            assert!(complaint.contains(&format!("byte {at}:")) && complaint.contains(what), "{packing:?}: {complaint}");
        }
    }
}

#[test]
fn a_bomb_is_not_unpacked_past_its_stated_length() {
    for packing in [Packing::Lz4, Packing::Zstd] {
        let mut data = container(&[entry(PTX, 80, packing, &vec![b' '; 8 << 20])]);
        put(&mut data, 72, 8, 1000);
        assert!(complaint(&data).contains("unpack"), "{packing:?}");
    }
}

#[test]
fn random_damage_gives_text_or_an_error() {
    let (mut random, mut refused) = (Random(1), 0);
    for data in PACKINGS.map(sample) {
        for _ in 0..1000 {
            let mut damaged = data.clone();
            for reach in [data.len(), 128] {
                damaged[random.below(reach as u64) as usize] = random.bits() as u8;
            }
            match within_mebibytes(1, || fatbin::ptx(&damaged, Arch::Sm80)) {
                Ok(text) => assert!(text.len() < 2 * probe("").text().len()),
                Err(error) => refused += usize::from(matches!(error, Error::Malformed(_))),
            }
        }
    }
    assert!(refused > 500, "{refused}");
}
