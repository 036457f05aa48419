//! Views of f32 matrices that the pool's tasks share.

use std::marker::PhantomData;
use std::ops::Range;

use rustix::mm::{Advice, madvise};
use tch::Tensor;

use super::shim::describe;

/// A tensor's rows, each contiguous. A vector is one row.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub start: *mut f32,
    pub count: usize,
    pub width: usize,
    pub stride: usize,
    tensor: PhantomData<&'a ()>,
}

// SAFETY: reading is shared freely, and whoever writes vouches that no other task touches the same values.
unsafe impl Sync for Rows<'_> {}

impl<'a> Rows<'a> {
    pub fn of(tensor: &'a Tensor) -> Self {
        let (start, sizes, strides, _) = describe(tensor);
        let (count, width, stride) = match (sizes, strides) {
            (&[width], &[step]) if step == 1 || width == 1 => (1, width, width),
            (&[count, width], &[stride, step]) if step == 1 || width == 1 || count == 0 => (count, width, stride),
            (shape, strides) => panic!("CPU kernels take contiguous rows, not {shape:?} with strides {strides:?}"),
        };
        let [count, width, stride] = [count, width, stride].map(|size| size as usize);
        Self { start, count, width, stride, tensor: PhantomData }
    }

    /// A dense tensor's memory, cut into rows of `width`.
    pub fn pages(tensor: &'a Tensor, width: usize) -> Self {
        let (start, sizes, _, dense) = describe(tensor);
        assert!(dense, "pages lie end to end");
        Self { start, count: sizes.iter().product::<i64>() as usize / width, width, stride: width, tensor: PhantomData }
    }

    /// Pages that are read at random cost a page-table walk each, unless they share huge pages.
    pub fn prefer_huge_pages(self) {
        let (skip, bytes) = (self.start.cast::<u8>().align_offset(4096), self.count * self.stride * size_of::<f32>());
        // SAFETY: the range lies in the tensor, and the advice changes no value. Without it, it is only slower.
        let _ = unsafe {
            madvise(self.start.byte_add(skip.min(bytes)).cast(), bytes.saturating_sub(skip), Advice::LinuxHugepage)
        };
    }

    /// The first row, in every row's place.
    pub fn repeated(self) -> Self {
        Self { stride: 0, ..self }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        assert!(row < self.count);
        // SAFETY: the row lies in the tensor, which outlives this view.
        unsafe { std::slice::from_raw_parts(self.start.add(row * self.stride), self.width) }
    }

    /// Where a value lies, and the stride of the rows.
    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> (*mut f32, usize) {
        (self.start.wrapping_add(row * self.stride + column), self.stride)
    }

    /// # Safety
    /// Nothing else may touch these values while the slice lives.
    #[inline(always)]
    pub unsafe fn part_mut(&self, row: usize, columns: Range<usize>) -> &'a mut [f32] {
        assert!(row < self.count && columns.end <= self.width);
        // SAFETY: the part lies in the tensor, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride + columns.start), columns.len()) }
    }
}
