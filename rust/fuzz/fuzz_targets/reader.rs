//! No file makes the reader panic, the size of the windows changes nothing, and a rewritten file
//! is clean and has the same scalars.
#![no_main]

use std::num::NonZero;

use tallyboard_core::format::record;
use tallyboard_core::reader::{
    Audit, Columns, Damage, Edit, Kind, Merge, Overview, Problem, Rewrite, Sink,
};

/// Random bytes have no valid checksums. So the input is a series of pieces, each after a byte
/// that gives its size and a byte that says whether it is framed, torn or left raw.
fn file_from(mut input: &[u8]) -> Vec<u8> {
    let mut file = Vec::new();
    while let [size, form, rest @ ..] = input {
        let piece;
        (piece, input) = rest.split_at(rest.len().min(usize::from(*size)));
        if *form == 0xff {
            file.extend(piece);
            continue;
        }
        record::frame(&mut file, piece).unwrap();
        let torn = usize::from(form.saturating_sub(0xc0));
        file.truncate(file.len().saturating_sub(torn));
    }
    file
}

fn read(files: &[Vec<u8>], window: usize, sink: &mut impl Sink) -> Vec<Damage> {
    let (mut merge, mut damage) = (Merge::new(true), Vec::new());
    let listed = Vec::from_iter(files.iter().map(|file| ("tfevents", file.len() as u64)));
    merge.extend(&listed).unwrap();
    while let Some(wanted) = merge.run(sink, &mut damage).unwrap() {
        let file = &files[wanted.file];
        let rest = &file[wanted.offset as usize..];
        let window = &rest[..rest.len().min(window.max(wanted.least))];
        merge.supply(window, file.len() as u64).unwrap();
    }
    damage
}

/// The steps of the rows, and the damage.
fn rows(files: &[Vec<u8>], window: usize, kind: Kind) -> (Vec<i64>, Vec<Damage>) {
    let mut columns = Columns::new(kind, Box::new(|_| Ok(true)), false);
    let damage = read(files, window, &mut columns);
    columns.end_run().unwrap();
    (columns.take_rows().steps, damage)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // One byte value, which events seldom have, parts the files of the run.
    let files = Vec::from_iter(input.splitn(3, |&byte| byte == 0xfe).map(file_from));
    let whole = rows(&files, usize::MAX, Kind::Scalar);
    assert_eq!(rows(&files, 1, Kind::Scalar), whole);
    for kind in Kind::ALL {
        rows(&files, usize::MAX, kind);
    }
    let (mut overview, mut audit) = (Overview::default(), Audit::default());
    read(&files, usize::MAX, &mut overview);
    while overview.end_pass().unwrap() {
        read(&files, usize::MAX, &mut overview);
    }
    read(&files, usize::MAX, &mut audit);
    while audit.end_pass().unwrap() {
        read(&files, usize::MAX, &mut audit);
    }

    let every = NonZero::<u64>::MIN;
    let rename = move |tag: &str| {
        let name = format!("new/{tag}");
        Ok(Some(Edit { name, every }))
    };
    let mut rewrite = Rewrite::new(Box::new(rename), false);
    read(&files, usize::MAX, &mut rewrite);
    while rewrite.end_pass().unwrap() {
        read(&files, usize::MAX, &mut rewrite);
    }
    let (steps, damage) = rows(&[rewrite.take_output()], usize::MAX, Kind::Scalar);
    assert_eq!(damage, []);
    // Moving a tag's metadata to the front can turn hidden tensors into scalars.
    if !audit.problems().any(|found| found.0 == Problem::Hidden) {
        assert_eq!(steps, whole.0);
    }
});
