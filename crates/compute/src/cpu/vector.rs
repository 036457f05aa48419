//! Sixteen f32 lanes on each instruction set, and the choice among those at run time.

pub const LANES: usize = 16;

/// Two bf16 values in each lane.
#[repr(C, align(64))]
pub struct Pairs([u32; LANES]);

pub trait Vector: Copy {
    /// How many of these fit in registers beside their operands.
    const SUMS: usize;

    fn splat(value: f32) -> Self;
    fn load(values: &[f32; LANES]) -> Self;
    /// Sets the bits that `pairs` has within `mask`, once it is moved left by `shift`.
    fn with_bits(self, pairs: &Pairs, shift: i32, mask: u32) -> Self;
    /// Takes each lane for a pair of bf16, and widens the low or the high one.
    fn half(self, high: bool) -> Self;
    /// Takes finite f16 values.
    fn from_halves(halves: &[u16; LANES]) -> Self;
    fn store(self, values: &mut [f32; LANES]);
    fn mul_add(self, factor: Self, sum: Self) -> Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.mul_add(Self::splat(1.0), other)
    }
}

/// Code that is compiled once for each instruction set. Mark `run`, and all that it calls, `#[inline(always)]`.
pub trait Kernel {
    fn run<V: Vector>(self);
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Form {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

fn best_form() -> Form {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
        return if is_x86_feature_detected!("avx512f") { Form::Avx512 } else { Form::Avx2 };
    }
    Form::Portable
}

/// Whether this processor can unpack weights faster than it can read them.
pub fn is_wide() -> bool {
    #[cfg(target_arch = "x86_64")]
    return cfg!(test) || best_form() == Form::Avx512;
    #[cfg(not(target_arch = "x86_64"))]
    cfg!(test)
}

pub fn dispatch(kernel: impl Kernel) {
    let form = best_form();
    #[cfg(test)]
    let form = FORCED.read().unwrap().unwrap_or(form);
    match form {
        Form::Portable => kernel.run::<Portable>(),
        // SAFETY: the processor has these features.
        #[cfg(target_arch = "x86_64")]
        Form::Avx2 => unsafe { x86::on_avx2(kernel) },
        // SAFETY: the processor has these features.
        #[cfg(target_arch = "x86_64")]
        Form::Avx512 => unsafe { x86::on_avx512(kernel) },
    }
}

/// Lets the compiler vectorize plain loops for this processor. Mark the closure `#[inline(always)]`.
pub fn vectorized(loops: impl FnOnce()) {
    struct Loops<F>(F);

    impl<F: FnOnce()> Kernel for Loops<F> {
        #[inline(always)]
        fn run<V: Vector>(self) {
            self.0()
        }
    }
    dispatch(Loops(loops));
}

#[cfg(test)]
static FORCED: std::sync::RwLock<Option<Form>> = std::sync::RwLock::new(None);

/// Runs a test once on each form that this processor has.
#[cfg(test)]
pub fn for_each_cpu_form(test: impl Fn()) {
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    super::start_pool(3);
    let forms = [
        Form::Portable,
        #[cfg(target_arch = "x86_64")]
        Form::Avx2,
        #[cfg(target_arch = "x86_64")]
        Form::Avx512,
    ];
    for form in forms.into_iter().filter(|&form| form <= best_form()) {
        *FORCED.write().unwrap() = Some(form);
        test();
    }
}

#[derive(Clone, Copy)]
struct Portable([f32; LANES]);

impl Vector for Portable {
    const SUMS: usize = 4;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn load(values: &[f32; LANES]) -> Self {
        Self(*values)
    }

    #[inline(always)]
    fn with_bits(self, pairs: &Pairs, shift: i32, mask: u32) -> Self {
        let bits = |lane: usize| self.0[lane].to_bits() | pairs.0[lane].rotate_left(shift as u32) & mask;
        Self(std::array::from_fn(|lane| f32::from_bits(bits(lane))))
    }

    #[inline(always)]
    fn half(self, high: bool) -> Self {
        Self(self.0.map(f32::to_bits).map(|pair| f32::from_bits(if high { pair & 0xffff_0000 } else { pair << 16 })))
    }

    #[inline(always)]
    fn from_halves(halves: &[u16; LANES]) -> Self {
        // With the bits in their places, only the exponent's bias is left to mend.
        let moved = |half: u32| f32::from_bits((half & 0x8000) << 16 | (half & 0x7fff) << 13);
        Self(halves.map(|half| moved(half.into()) * (1u128 << 112) as f32))
    }

    #[inline(always)]
    fn store(self, values: &mut [f32; LANES]) {
        *values = self.0;
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, sum: Self) -> Self {
        Self(std::array::from_fn(|lane| self.0[lane] * factor.0[lane] + sum.0[lane]))
    }
}

/// The vector types are private, so their methods run only under the functions that enable their features.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Kernel, LANES, Pairs, Vector};

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn on_avx2(kernel: impl Kernel) {
        kernel.run::<Avx2>()
    }

    #[target_feature(enable = "avx512f")]
    pub fn on_avx512(kernel: impl Kernel) {
        kernel.run::<Avx512>()
    }

    #[derive(Clone, Copy)]
    struct Avx2([__m256; 2]);

    impl Vector for Avx2 {
        const SUMS: usize = 6;

        #[inline(always)]
        fn splat(value: f32) -> Self {
            // SAFETY: see the module's comment.
            Self([unsafe { _mm256_set1_ps(value) }; 2])
        }

        #[inline(always)]
        fn load(values: &[f32; LANES]) -> Self {
            // SAFETY: both halves lie in `values`.
            unsafe { Self([_mm256_loadu_ps(values.as_ptr()), _mm256_loadu_ps(values.as_ptr().add(8))]) }
        }

        #[inline(always)]
        fn with_bits(mut self, pairs: &Pairs, shift: i32, mask: u32) -> Self {
            for (part, own) in self.0.iter_mut().enumerate() {
                // Volatile, or the compiler keeps the pairs in registers for their second use, and spills sums instead.
                // SAFETY: both parts lie in `pairs`, which is aligned.
                unsafe {
                    let bits = std::ptr::from_ref(pairs).cast::<__m256i>().add(part).read_volatile();
                    let by = _mm256_set1_epi32(shift.abs());
                    let moved = if shift < 0 { _mm256_srlv_epi32(bits, by) } else { _mm256_sllv_epi32(bits, by) };
                    let kept = _mm256_and_si256(moved, _mm256_set1_epi32(mask as i32));
                    *own = _mm256_castsi256_ps(_mm256_or_si256(_mm256_castps_si256(*own), kept));
                }
            }
            self
        }

        #[inline(always)]
        fn half(self, high: bool) -> Self {
            // SAFETY: see the module's comment.
            unsafe {
                let (a, b) = (_mm256_castps_si256(self.0[0]), _mm256_castps_si256(self.0[1]));
                let mask = _mm256_set1_epi32(-1 << 16);
                let (a, b) = match high {
                    true => (_mm256_and_si256(a, mask), _mm256_and_si256(b, mask)),
                    false => (_mm256_slli_epi32(a, 16), _mm256_slli_epi32(b, 16)),
                };
                Self([_mm256_castsi256_ps(a), _mm256_castsi256_ps(b)])
            }
        }

        #[inline(always)]
        fn from_halves(halves: &[u16; LANES]) -> Self {
            let parts = halves.as_ptr().cast::<__m128i>();
            // SAFETY: both parts lie in `halves`.
            unsafe { Self([_mm256_cvtph_ps(_mm_loadu_si128(parts)), _mm256_cvtph_ps(_mm_loadu_si128(parts.add(1)))]) }
        }

        #[inline(always)]
        fn store(self, values: &mut [f32; LANES]) {
            // SAFETY: both halves lie in `values`.
            unsafe {
                _mm256_storeu_ps(values.as_mut_ptr(), self.0[0]);
                _mm256_storeu_ps(values.as_mut_ptr().add(8), self.0[1]);
            }
        }

        #[inline(always)]
        fn mul_add(self, Self(factor): Self, Self(sum): Self) -> Self {
            // SAFETY: see the module's comment.
            unsafe {
                Self([_mm256_fmadd_ps(self.0[0], factor[0], sum[0]), _mm256_fmadd_ps(self.0[1], factor[1], sum[1])])
            }
        }
    }

    #[derive(Clone, Copy)]
    struct Avx512(__m512);

    impl Vector for Avx512 {
        // Registers hold 24, but with its prefetches such a tile can run at half speed on Zen 5.
        const SUMS: usize = 16;

        #[inline(always)]
        fn splat(value: f32) -> Self {
            // SAFETY: see the module's comment.
            Self(unsafe { _mm512_set1_ps(value) })
        }

        #[inline(always)]
        fn load(values: &[f32; LANES]) -> Self {
            // SAFETY: `values` has a whole vector.
            Self(unsafe { _mm512_loadu_ps(values.as_ptr()) })
        }

        #[inline(always)]
        fn with_bits(self, pairs: &Pairs, shift: i32, mask: u32) -> Self {
            // SAFETY: `pairs` has a whole vector.
            unsafe {
                let (bits, by) = (_mm512_loadu_si512(pairs.0.as_ptr().cast()), _mm512_set1_epi32(shift.abs()));
                let moved = if shift < 0 { _mm512_srlv_epi32(bits, by) } else { _mm512_sllv_epi32(bits, by) };
                let kept = _mm512_and_si512(moved, _mm512_set1_epi32(mask as i32));
                Self(_mm512_castsi512_ps(_mm512_or_si512(_mm512_castps_si512(self.0), kept)))
            }
        }

        #[inline(always)]
        fn half(self, high: bool) -> Self {
            // SAFETY: see the module's comment.
            unsafe {
                let pairs = _mm512_castps_si512(self.0);
                let wide = if high {
                    _mm512_and_si512(pairs, _mm512_set1_epi32(-1 << 16))
                } else {
                    _mm512_slli_epi32(pairs, 16)
                };
                Self(_mm512_castsi512_ps(wide))
            }
        }

        #[inline(always)]
        fn from_halves(halves: &[u16; LANES]) -> Self {
            // SAFETY: `halves` has a whole vector.
            Self(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(halves.as_ptr().cast())) })
        }

        #[inline(always)]
        fn store(self, values: &mut [f32; LANES]) {
            // SAFETY: `values` has a whole vector.
            unsafe { _mm512_storeu_ps(values.as_mut_ptr(), self.0) }
        }

        #[inline(always)]
        fn mul_add(self, factor: Self, sum: Self) -> Self {
            // SAFETY: see the module's comment.
            Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, sum.0) })
        }
    }
}
