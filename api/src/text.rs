//! Small functions for text: a stable hash, shortening, plurals, and decoding the files that users
//! write.

use encoding_rs::{Encoding, UTF_8};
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

/// Such as `45s`, `30m` or `2h5m`, rounded down.
pub fn short_duration(duration: std::time::Duration) -> String {
    let seconds = duration.as_secs();
    match (seconds / 3600, seconds / 60 % 60) {
        (0, 0) => format!("{seconds}s"),
        (0, minutes) => format!("{minutes}m"),
        (hours, 0) => format!("{hours}h"),
        (hours, minutes) => format!("{hours}h{minutes}m"),
    }
}

/// The text of a file as editors save it: UTF-8 or UTF-16, with or without a byte order mark or
/// CRLF.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    let (encoding, mark_length) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark_length..]);
    let text = text.ok_or("the file is not text; save it as UTF-8")?;
    Ok(text.replace("\r\n", "\n"))
}

/// Some GPUs of a node, as in `node-a/gpu-1a2b3c4d,gpu-5e6f7a8b`.
pub fn gpus_of_node(node: &str, gpus: &[impl std::borrow::Borrow<str>]) -> String {
    format!("{node}/{}", gpus.join(","))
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
