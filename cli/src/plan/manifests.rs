//! This file reads Kubernetes objects from YAML or JSON, in the forms that kubectl accepts: files,
//! directories, several documents in one file, and lists.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;
use tranche_api::text;

use super::{json_size, kinds};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const MAX_FILE_MIB: u64 = 64;
const MAX_DOCUMENTS: usize = 100_000;
/// With aliases expanded. This bounds the memory that one file can take.
const MAX_VALUES: usize = 4_000_000;
const MAX_DEPTH: usize = 64;

/// The objects in a file, in a directory's files, or on standard input if `path` is `-`.
pub fn read(path: &Path) -> Result<Vec<Value>> {
    if path.is_dir() {
        return read_directory(path);
    }
    let name = || path.display().to_string();
    let bytes = read_bytes(path).with_context(name)?;
    parse(&bytes).with_context(name)
}

fn read_directory(directory: &Path) -> Result<Vec<Value>> {
    let entries = fs::read_dir(directory).with_context(|| directory.display().to_string())?;
    let mut files = Vec::new();
    for entry in entries {
        let path = entry?.path();
        let extension = path.extension().unwrap_or_default();
        if path.is_file() && EXTENSIONS.iter().any(|known| extension == *known) {
            files.push(path);
        }
    }
    files.sort();
    let mut objects = Vec::new();
    for file in files {
        objects.extend(read(&file)?);
    }
    Ok(objects)
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(fs::File::open(path)?)
    };
    let mut bytes = Vec::new();
    let limit = MAX_FILE_MIB << 20;
    source.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= limit,
        "it is larger than {MAX_FILE_MIB}Mi; split it, and repeat -f"
    );
    Ok(bytes)
}

fn too_large() -> anyhow::Error {
    anyhow!(
        "it is more than plan reads from one file, which is {MAX_DOCUMENTS} documents, {MAX_VALUES} \
         values, {MAX_DEPTH} levels of nesting and 50000 aliases that stand for a million values; \
         split it, and repeat -f"
    )
}

/// Reads YAML 1.1 as kubectl does, in which `0400` is octal and the last of two equal keys wins.
fn parse_yaml(text: &str) -> Result<Vec<Value>> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! {
            max_documents: MAX_DOCUMENTS,
            max_nodes: MAX_VALUES,
            max_events: 2 * MAX_VALUES,
            max_depth: MAX_DEPTH,
            max_merge_keys: MAX_VALUES,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let text = error.without_snippet().to_string();
        // The parser reports a limit under several kinds of error.
        if text.contains("budget breached") || text.contains("limit exceeded") {
            too_large()
        } else {
            error.into()
        }
    })
}

fn parse(bytes: &[u8]) -> Result<Vec<Value>> {
    let text = text::decode(bytes).map_err(|error| anyhow!(error))?;
    let documents = match json_size::measure(&text) {
        Some(size) => {
            ensure!(
                size.documents <= MAX_DOCUMENTS
                    && size.values <= MAX_VALUES
                    && size.depth <= MAX_DEPTH,
                too_large()
            );
            serde_json::Deserializer::from_str(&text)
                .into_iter()
                .collect::<Result<_, _>>()?
        }
        None => parse_yaml(&text)?,
    };
    let mut objects = Vec::new();
    collect_objects(Value::Array(documents), &mut objects)?;
    Ok(objects)
}

/// Unpacks arrays and lists, and passes over empty documents.
fn collect_objects(mut value: Value, objects: &mut Vec<Value>) -> Result<()> {
    if value.is_null() {
        return Ok(());
    }
    if let Value::Array(items) = value {
        return items
            .into_iter()
            .try_for_each(|item| collect_objects(item, objects));
    }
    let number = objects.len() + 1;
    let Some(kind) = value["kind"].as_str().map(str::to_owned) else {
        bail!("object {number} has no kind, so it is not a Kubernetes manifest");
    };
    if kind.ends_with("List")
        && let Some(items) = value.get_mut("items")
    {
        set_missing_kinds(items, kind.trim_end_matches("List"));
        return collect_objects(items.take(), objects);
    }
    kinds::check(&value).with_context(|| format!("object {number}"))?;
    objects.push(value);
    Ok(())
}

/// The API server leaves the kind out of the items of a list such as a `PodList`.
fn set_missing_kinds(items: &mut Value, kind: &str) {
    let items = items.as_array_mut().into_iter().flatten();
    for item in items.filter_map(Value::as_object_mut) {
        item.entry("kind").or_insert(kind.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_lists_and_json_read_the_same() {
        let pod = r#"{"kind": "Pod"}"#;
        let job = r#"{"kind": "Job"}"#;
        let clean = parse(b"kind: Pod\n---\nkind: Job\n").unwrap();
        assert_eq!(clean.len(), 2);
        for text in [
            "\u{feff}# mine\r\n---\r\nkind: Pod\r\n---\r\n# nothing\r\n---\r\nkind: Job\r\n...\r\n"
                .to_owned(),
            format!("{pod}\n{job}"),
            format!("[\n\t{pod},\n\t{job}]"),
            format!("kind: List\nitems:\n- {{kind: PodList, items: [{{}}]}}\n- {job}\n"),
        ] {
            assert_eq!(parse(text.as_bytes()).unwrap(), clean, "{text}");
        }
        assert!(
            parse(b"replicas: 3")
                .unwrap_err()
                .to_string()
                .contains("no kind")
        );
    }

    #[test]
    fn what_kubectl_reads_is_read_and_more_than_the_limits_is_refused_in_our_words() {
        let pod = parse(b"{kind: Pod, mode: 0400, a: 1, a: 2, day: 08, id: '007'}")
            .unwrap()
            .remove(0);
        assert_eq!(
            (&pod["mode"], &pod["a"], &pod["id"]),
            (&256.into(), &2.into(), &"007".into())
        );
        assert_eq!(
            parse("kind: Pod\n---\n".repeat(2000).as_bytes())
                .unwrap()
                .len(),
            2000
        );

        let mut aliases = "a0: &a0 [x, x]\n".to_owned();
        for level in 1..30 {
            aliases += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
        }
        let deep = format!("a: {}{}", "[".repeat(100), "]".repeat(100));
        for text in [aliases, deep, "--- a\n".repeat(MAX_DOCUMENTS + 1)] {
            let refusal = parse(text.as_bytes()).unwrap_err().to_string();
            assert!(refusal.contains("split it"), "{refusal}");
        }
    }

    #[test]
    fn json_has_the_same_limits_as_yaml() {
        let nested = |levels: usize| {
            format!(
                r#"{{"kind": "Pod", "a": {}0{}}}"#,
                "[".repeat(levels - 1),
                "]".repeat(levels - 1)
            )
        };
        assert!(parse(nested(MAX_DEPTH).as_bytes()).is_ok());
        let many_values = format!(r#"{{"a": [{}0]}}"#, "0,".repeat(MAX_VALUES));
        for text in [
            nested(MAX_DEPTH + 1),
            many_values,
            "{}".repeat(MAX_DOCUMENTS + 1),
        ] {
            let refusal = parse(text.as_bytes()).err().unwrap().to_string();
            assert!(refusal.contains("split it"), "{refusal}");
        }
    }
}
