//! Walks MessagePack in place. It neither recurses nor believes a length that the bytes cannot hold.

use rmp::Marker;

/// By its first byte, the length of an unsigned number of up to 32 bits, and 0 for all else.
const SHORT_LENGTHS: [u8; 256] = {
    let mut lengths = [0; 256];
    let mut first = 0;
    while first < 0x80 {
        lengths[first] = 1;
        first += 1;
    }
    lengths[0xcc] = 2;
    lengths[0xcd] = 3;
    lengths[0xce] = 5;
    lengths
};

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it is not complete MessagePack")]
pub struct Broken;

/// A scalar, or the head of a container whose contents follow.
#[derive(Clone, Copy)]
pub enum Item<'a> {
    Nil,
    /// A negative number is in two's complement.
    Int(u64),
    Text(&'a [u8]),
    Binary(&'a [u8]),
    Array(usize),
    Map(usize),
    Other,
}

#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    /// Stands in for a field that is absent.
    pub const NIL: Self = Self(&[0xc0]);

    fn take(&mut self, len: usize) -> Result<&'a [u8], Broken> {
        self.0.split_off(..len).ok_or(Broken)
    }

    #[inline]
    fn number<const N: usize>(&mut self) -> Result<u64, Broken> {
        Ok(self.take(N)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn sized<const N: usize>(&mut self, more: usize) -> Result<&'a [u8], Broken> {
        let len = self.number::<N>()? as usize;
        self.take(len.saturating_add(more))
    }

    fn count<const N: usize>(&mut self) -> Result<usize, Broken> {
        let count = self.number::<N>()? as usize;
        if count <= self.0.len() { Ok(count) } else { Err(Broken) }
    }

    /// The next item if it is a number as tokens are, and is not at the very end. Their widths vary at random,
    /// so this does not branch on them.
    #[inline]
    pub fn short_number(&mut self) -> Option<u32> {
        let bytes: &[u8; 5] = self.0.first_chunk()?;
        let len = usize::from(SHORT_LENGTHS[usize::from(bytes[0])]);
        let bits = u64::from(bytes[0]) << 32 | u64::from(u32::from_be_bytes(*bytes.last_chunk()?));
        let mask = (1 << (8 * len.checked_sub(1)?.max(1))) - 1;
        self.0 = self.0.get(len..)?;
        Some((bits >> (40 - 8 * len) & mask) as u32)
    }

    #[inline]
    pub fn item(&mut self) -> Result<Item<'a>, Broken> {
        Ok(match Marker::from_u8(self.number::<1>()? as u8) {
            Marker::Null => Item::Nil,
            Marker::FixPos(number) => Item::Int(number.into()),
            Marker::FixNeg(number) => Item::Int(number as u64),
            Marker::U8 => Item::Int(self.number::<1>()?),
            Marker::U16 => Item::Int(self.number::<2>()?),
            Marker::U32 => Item::Int(self.number::<4>()?),
            Marker::U64 | Marker::I64 => Item::Int(self.number::<8>()?),
            Marker::I8 => Item::Int(self.number::<1>()? as i8 as u64),
            Marker::I16 => Item::Int(self.number::<2>()? as i16 as u64),
            Marker::I32 => Item::Int(self.number::<4>()? as i32 as u64),
            Marker::FixStr(len) => Item::Text(self.take(len.into())?),
            Marker::Str8 => Item::Text(self.sized::<1>(0)?),
            Marker::Str16 => Item::Text(self.sized::<2>(0)?),
            Marker::Str32 => Item::Text(self.sized::<4>(0)?),
            Marker::Bin8 => Item::Binary(self.sized::<1>(0)?),
            Marker::Bin16 => Item::Binary(self.sized::<2>(0)?),
            Marker::Bin32 => Item::Binary(self.sized::<4>(0)?),
            Marker::FixArray(len) => Item::Array(len.into()),
            Marker::Array16 => Item::Array(self.count::<2>()?),
            Marker::Array32 => Item::Array(self.count::<4>()?),
            Marker::FixMap(len) => Item::Map(len.into()),
            Marker::Map16 => Item::Map(self.count::<2>()?),
            Marker::Map32 => Item::Map(self.count::<4>()?),
            Marker::True | Marker::False => Item::Other,
            Marker::F32 => self.take(4).map(|_| Item::Other)?,
            Marker::F64 => self.take(8).map(|_| Item::Other)?,
            Marker::FixExt1 => self.take(2).map(|_| Item::Other)?,
            Marker::FixExt2 => self.take(3).map(|_| Item::Other)?,
            Marker::FixExt4 => self.take(5).map(|_| Item::Other)?,
            Marker::FixExt8 => self.take(9).map(|_| Item::Other)?,
            Marker::FixExt16 => self.take(17).map(|_| Item::Other)?,
            Marker::Ext8 => self.sized::<1>(1).map(|_| Item::Other)?,
            Marker::Ext16 => self.sized::<2>(1).map(|_| Item::Other)?,
            Marker::Ext32 => self.sized::<4>(1).map(|_| Item::Other)?,
            Marker::Reserved => return Err(Broken),
        })
    }

    /// Splits off the next value with all that is in it.
    pub fn value(&mut self) -> Result<Self, Broken> {
        let start = self.0;
        let mut left = 1usize;
        while left > 0 {
            if self.short_number().is_some() {
                left -= 1;
                continue;
            }
            let inside = match self.item()? {
                Item::Array(len) => len,
                Item::Map(len) => len * 2,
                _ => 0,
            };
            left = (left - 1).saturating_add(inside);
        }
        Ok(Self(&start[..start.len() - self.0.len()]))
    }

    pub fn peek(mut self) -> Item<'a> {
        self.item().unwrap_or(Item::Other)
    }

    pub fn text(self) -> Option<&'a [u8]> {
        if let Item::Text(text) = self.peek() { Some(text) } else { None }
    }

    pub fn int(self) -> Option<u64> {
        if let Item::Int(number) = self.peek() { Some(number) } else { None }
    }

    /// The elements of an array. Any other value has none.
    pub fn elements(mut self) -> impl Iterator<Item = Self> {
        let len = if let Ok(Item::Array(len)) = self.item() { len } else { 0 };
        (0..len).map_while(move |_| self.value().ok())
    }

    /// The value under a key, if this is a map.
    pub fn get(mut self, key: &str) -> Option<Self> {
        let Ok(Item::Map(len)) = self.item() else { return None };
        for _ in 0..len {
            if self.value().ok()?.text() == Some(key.as_bytes()) {
                return Some(self);
            }
            self.value().ok()?;
        }
        None
    }
}
