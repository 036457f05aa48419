//! The header of a NumPy file. The values follow it as they are, little-endian and in row order.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    Uint8,
    F32,
}

/// The magic string and version 1.0.
const START: &[u8] = b"\x93NUMPY\x01\x00";
const ALIGNMENT: usize = 64;

/// For `[frames, height, width, colours]`.
pub fn header(element: Element, [frames, height, width, colours]: [u32; 4]) -> Vec<u8> {
    let descr = if element == Element::Uint8 { "|u1" } else { "<f4" };
    let fields =
        format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({frames}, {height}, {width}, {colours}), }}");
    let before = START.len() + size_of::<u16>();
    let length = (before + fields.len() + 1).next_multiple_of(ALIGNMENT) - before;
    [START, &(length as u16).to_le_bytes(), format!("{fields:<0$}\n", length - 1).as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_is_what_numpy_writes() {
        for (element, descr) in [(Element::Uint8, "|u1"), (Element::F32, "<f4")] {
            let fields = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': (81, 480, 832, 3), }}");
            let expected = [b"\x93NUMPY\x01\x00v\x00", fields.as_bytes(), &[b' '; 47], b"\n"].concat();
            assert_eq!(header(element, [81, 480, 832, 3]), expected);
        }
    }
}
