//! Reads manifests as people save them.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;
use tranche_api::text;

/// The objects in a file, in a directory's files, or on standard input for `-`.
pub fn read(path: &Path) -> Result<Vec<Value>> {
    let named = || path.display().to_string();
    if path.is_dir() {
        let mut files: Vec<PathBuf> = fs::read_dir(path)
            .with_context(named)?
            .map(|entry| Ok(entry?.path()))
            .collect::<Result<_>>()?;
        files.retain(|file| {
            file.is_file()
                && file
                    .extension()
                    .is_some_and(|end| end == "yaml" || end == "yml" || end == "json")
        });
        files.sort();
        return Ok(files
            .iter()
            .map(|file| read(file))
            .collect::<Result<Vec<_>>>()?
            .concat());
    }
    let mut bytes = Vec::new();
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(fs::File::open(path).with_context(named)?)
    };
    { source }.read_to_end(&mut bytes).with_context(named)?;
    parse(&bytes).with_context(named)
}

/// Other kinds are passed over, so a misspelt one would silently be missing from the plan.
fn check_kind(kind: &str) -> Result<()> {
    let known = "Pod Deployment StatefulSet DaemonSet ReplicaSet ReplicationController Job \
                 CronJob ResourceClaim ResourceClaimTemplate DeviceClass ResourceQuota";
    if let Some(meant) = known
        .split(' ')
        .find(|known| *known != kind && known.eq_ignore_ascii_case(kind))
    {
        bail!("there is no kind {kind:?}; write {meant}");
    }
    if !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        bail!("there is no kind {kind:?}; a kind has only ASCII letters, digits and hyphens");
    }
    Ok(())
}

fn parse(bytes: &[u8]) -> Result<Vec<Value>> {
    let text = text::decode(bytes).map_err(|error| anyhow!(error))?;
    let json: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(&text)
        .into_iter()
        .collect();
    let mut pending = json.or_else(|_| serde_saphyr::from_multiple(&text))?;
    pending.reverse();
    let mut objects = Vec::new();
    while let Some(mut next) = pending.pop() {
        match (next["kind"].as_str().map(str::to_owned), &mut next) {
            (_, Value::Null) => {}
            (_, Value::Array(items)) => pending.extend(items.drain(..).rev()),
            (Some(kind), list) if kind.ends_with("List") && list.get("items").is_some() => {
                // The API leaves the kind out of a typed list's items.
                for item in list["items"]
                    .as_array_mut()
                    .into_iter()
                    .flatten()
                    .filter_map(Value::as_object_mut)
                {
                    item.entry("kind")
                        .or_insert(kind.trim_end_matches("List").into());
                }
                pending.push(list["items"].take());
            }
            (Some(kind), _) => {
                check_kind(&kind).with_context(|| format!("object {}", objects.len() + 1))?;
                objects.push(next);
            }
            (None, _) => bail!(
                "object {} has no kind, so it is not a Kubernetes manifest",
                objects.len() + 1
            ),
        }
    }
    Ok(objects)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_lists_and_json_read_the_same() {
        let (a, b) = (r#"{"kind": "Pod"}"#, r#"{"kind": "Job"}"#);
        let clean = parse(b"kind: Pod\n---\nkind: Job\n").unwrap();
        assert_eq!(clean.len(), 2);
        for text in [
            "\u{feff}# mine\r\n---\r\nkind: Pod\r\n---\r\n# nothing\r\n---\r\nkind: Job\r\n...\r\n"
                .to_owned(),
            format!("{a}\n{b}"),
            format!("[\n\t{a},\n\t{b}]"),
            format!("kind: List\nitems:\n- {{kind: PodList, items: [{{}}]}}\n- {b}\n"),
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
