//! This file reads Kubernetes objects from YAML or JSON, in the forms that kubectl accepts: files,
//! directories, several documents in one file, and lists.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;
use tranche_api::text;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const PLANNED_KINDS: [&str; 12] = [
    "Pod",
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "ReplicaSet",
    "ReplicationController",
    "Job",
    "CronJob",
    "ResourceClaim",
    "ResourceClaimTemplate",
    "DeviceClass",
    "ResourceQuota",
];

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

fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    if path != Path::new("-") {
        return fs::read(path);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn parse(bytes: &[u8]) -> Result<Vec<Value>> {
    let text = text::decode(bytes).map_err(|error| anyhow!(error))?;
    let as_json: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(&text)
        .into_iter()
        .collect();
    let documents = as_json.or_else(|_| serde_saphyr::from_multiple(&text))?;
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
    check_kind(&kind).with_context(|| format!("object {number}"))?;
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

/// Unknown kinds are passed over, so a misspelt one would silently be missing from the plan.
fn check_kind(kind: &str) -> Result<()> {
    let differs_only_in_case = |known: &&str| *known != kind && known.eq_ignore_ascii_case(kind);
    if let Some(meant) = PLANNED_KINDS.into_iter().find(differs_only_in_case) {
        bail!("there is no kind {kind:?}; write {meant}");
    }
    if !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        bail!("there is no kind {kind:?}; a kind has only ASCII letters, digits and hyphens");
    }
    Ok(())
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
    fn a_misspelt_kind_is_an_error_and_a_foreign_one_is_not() {
        let read = |kind: &str| {
            parse(format!("kind: {kind}").as_bytes()).map_err(|error| format!("{error:#}"))
        };
        assert_eq!(
            read("statefulset").unwrap_err(),
            "object 1: there is no kind \"statefulset\"; write StatefulSet"
        );
        assert_eq!(
            ["Pod.", "Ｐod", "RayJob"].map(|kind| read(kind).is_ok()),
            [false, false, true]
        );
    }
}
