//! Reads an array as aligned blocks in this machine's byte order, copying only where it must.

use std::ops::Range;

use super::layout::Axis;
use super::{ArrayView, Layout};

/// The most elements in a block: small enough to stay in the L1 cache between two loops.
pub(crate) const BLOCK: usize = 2048;
/// The most elements in a block that needs no buffer, for kernels that gain by longer ones.
pub(crate) const LONG_BLOCK: usize = 8192;

/// The raw bits of one element.
pub(crate) trait Word: bytemuck::Pod {
    fn swap_bytes(self) -> Self;
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {
            fn swap_bytes(self) -> Self {
                self.swap_bytes()
            }
        }
    )*};
}
words!(u8, u16, u32, u64);

impl ArrayView<'_> {
    /// Gives `visit` the stored elements of `range`, at most [`BLOCK`] at a time.
    pub(crate) fn for_each_block<W: Word>(&self, range: Range<usize>, visit: &mut dyn FnMut(&[W])) {
        self.for_each_long_block(range, BLOCK, visit);
    }

    /// The same, but `in_place` at a time if they need no copying.
    pub(crate) fn for_each_long_block<W: Word>(
        &self,
        range: Range<usize>,
        in_place: usize,
        visit: &mut dyn FnMut(&[W]),
    ) {
        match self.as_words() {
            Some(words) => words[range].chunks(in_place).for_each(visit),
            None => self.for_each_copy(range, visit),
        }
    }

    /// Not inlined, so that other arrays do not touch the stack pages of its buffer.
    #[inline(never)]
    fn for_each_copy<W: Word>(&self, range: Range<usize>, visit: &mut dyn FnMut(&[W])) {
        let mut rows = Rows::starting_at(&self.layout, range.start);
        let mut buffer = [W::zeroed(); BLOCK];
        for start in range.clone().step_by(BLOCK) {
            let block = &mut buffer[..BLOCK.min(range.end - start)];
            rows.gather(self.bytes, block);
            if self.swapped {
                block.iter_mut().for_each(|word| *word = word.swap_bytes());
            }
            visit(block);
        }
    }

    fn as_words<W: Word>(&self) -> Option<&[W]> {
        match self.layout.axes[..] {
            [axis] if axis.stride == size_of::<W>() as isize && !self.swapped => {
                bytemuck::try_cast_slice(&self.bytes[..self.layout.span()]).ok()
            }
            _ => None,
        }
    }
}

/// A position in the array, which moves along the innermost axis and then on to the next row.
struct Rows<'a> {
    axes: &'a [Axis],
    /// No axis but a lone one is shorter than two, so a `usize` limits their number.
    index: [usize; usize::BITS as usize],
    row_offset: isize,
}

impl<'a> Rows<'a> {
    fn starting_at(layout: &'a Layout, mut position: usize) -> Self {
        let axes = &layout.axes[..];
        let mut index = [0; usize::BITS as usize];
        for (axis, i) in axes.iter().zip(&mut index) {
            *i = position % axis.len;
            position /= axis.len;
        }
        let outer = axes.iter().zip(&index).skip(1);
        let offsets = outer.map(|(axis, &i)| axis.stride * i as isize);
        let row_offset = layout.start as isize + offsets.sum::<isize>();
        Self {
            axes,
            index,
            row_offset,
        }
    }

    fn gather<W: Word>(&mut self, bytes: &[u8], mut block: &mut [W]) {
        let inner = self.axes[0];
        while !block.is_empty() {
            let column = self.index[0];
            let (run, rest) = block.split_at_mut(block.len().min(inner.len - column));
            let start = self.row_offset + column as isize * inner.stride;
            copy_run(bytes, start, inner.stride, run);
            self.index[0] += run.len();
            if self.index[0] == inner.len {
                self.next_row();
            }
            block = rest;
        }
    }

    #[inline]
    fn next_row(&mut self) {
        self.index[0] = 0;
        for (axis, i) in self.axes.iter().zip(&mut self.index).skip(1) {
            if *i + 1 < axis.len {
                *i += 1;
                self.row_offset += axis.stride;
                return;
            }
            self.row_offset -= axis.stride * *i as isize;
            *i = 0;
        }
    }
}

#[inline]
fn copy_run<W: Word>(bytes: &[u8], start: isize, stride: isize, run: &mut [W]) {
    let last = start + (run.len() - 1) as isize * stride;
    let lowest = start.min(last);
    let source = &bytes[lowest as usize..start.max(last) as usize + size_of::<W>()];
    if stride == size_of::<W>() as isize && run.len() >= 16 {
        return bytemuck::cast_slice_mut(run).copy_from_slice(source);
    }
    for (i, word) in run.iter_mut().enumerate() {
        let offset = start - lowest + i as isize * stride;
        // SAFETY: `source` holds the run's first and last element, and any bits are a valid `W`.
        *word = unsafe { source.as_ptr().offset(offset).cast::<W>().read_unaligned() };
    }
}
