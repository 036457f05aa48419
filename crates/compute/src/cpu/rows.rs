//! Views of f32 matrices that the pool's tasks share.

use std::marker::PhantomData;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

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
        assert!(tensor.kind() == Kind::Float && tensor.device() == Device::Cpu, "CPU kernels take f32 on the CPU");
        let (count, width, stride) = match (&tensor.size()[..], &tensor.stride()[..]) {
            (&[width], &[step]) if step == 1 || width == 1 => (1, width, width),
            (&[count, width], &[stride, step]) if step == 1 || width == 1 || count == 0 => (count, width, stride),
            (shape, strides) => panic!("CPU kernels take contiguous rows, not {shape:?} with strides {strides:?}"),
        };
        let [count, width, stride] = [count, width, stride].map(|size| size as usize);
        Self { start: tensor.data_ptr().cast(), count, width, stride, tensor: PhantomData }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        assert!(row < self.count);
        // SAFETY: the row lies in the tensor, which outlives this view.
        unsafe { std::slice::from_raw_parts(self.start.add(row * self.stride), self.width) }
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

pub fn new_matrix(rows: usize, width: usize) -> Tensor {
    Tensor::empty([rows as i64, width as i64], (Kind::Float, Device::Cpu))
}
