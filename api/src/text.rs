//! Small functions for text: a stable hash, shortening, plurals, and decoding the files that users
//! write.

use ring::digest::{SHA256, digest};

/// A hash that is the same in every release, for names that outlive a process.
pub fn stable_hash(text: &str) -> u64 {
    let digest = digest(&SHA256, text.as_bytes());
    let mut first_bytes = [0; 8];
    first_bytes.copy_from_slice(&digest.as_ref()[..8]);
    u64::from_be_bytes(first_bytes)
}

/// At most `limit` bytes of `text`, ending in `...` if it was cut.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    let end = text.floor_char_boundary(limit.saturating_sub(3));
    format!("{}...", &text[..end])
}

/// A count with its noun, such as `1 GPU` or `2 GPUs`.
pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The text of a file as editors save it: UTF-8 or UTF-16, with or without a byte order mark or
/// CRLF.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    let text = text.ok_or("the file is not text; save it as UTF-8")?;
    Ok(text.replace("\r\n", "\n"))
}

fn decode_utf16(bytes: &[u8], read_unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, left_over) = bytes.as_chunks();
    if !left_over.is_empty() {
        return None;
    }
    let units: Vec<u16> = pairs.iter().copied().map(read_unit).collect();
    String::from_utf16(&units).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_the_start_of_sha256() {
        assert_eq!(stable_hash("abc"), 0xba78_16bf_8f01_cfea);
    }

    #[test]
    fn clipping_keeps_whole_characters() {
        assert_eq!(clip("ééééé", 8), "éé...");
        assert_eq!(clip("short", 8), "short");
    }

    #[test]
    fn every_encoding_reads_the_same() {
        for bytes in [
            &b"a\n"[..],
            b"\xef\xbb\xbfa\r\n",
            b"\xff\xfea\0\r\0\n\0",
            b"\xfe\xff\0a\0\n",
        ] {
            assert_eq!(decode(bytes).as_deref(), Ok("a\n"));
        }
        assert!(decode(b"\xff\x00").is_err());
    }
}
