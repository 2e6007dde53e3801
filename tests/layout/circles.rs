//! Finds import circles in one crate: among its files, and among the modules that share a parent,
//! where a folder counts as one module.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt,
    path::Path,
};

use crate::{
    imports::{self, Import},
    modules::{self, ReadFile},
};

pub struct Circle {
    /// The modules in order, such as `host → inventory → host`.
    pub route: String,
    /// One import for each step of the route, which shows where to start on a fix.
    examples: Vec<String>,
}

impl fmt::Display for Circle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n    {}", self.route, self.examples.join("\n    "))
    }
}

/// Returns the shortest circle through each module that is in one, in the crate that starts at the
/// file `root`.
pub fn find(root: &Path, read_file: ReadFile) -> Vec<Circle> {
    let mut files = Graph::default();
    let mut siblings = Graph::default();
    for import in imports::between_files(&modules::read_crate(root, read_file)) {
        files.add(&import.from, &import.to, &import);
        let mut segments = import.from.iter().zip(&import.to);
        if let Some(depth) = segments.position(|(from, to)| from != to) {
            siblings.add(&import.from[..=depth], &import.to[..=depth], &import);
        }
    }
    let mut circles = files.circles();
    circles.extend(siblings.circles());
    circles.sort_by(|a, b| a.route.cmp(&b.route));
    circles.dedup_by(|a, b| a.route == b.route);
    circles
}

fn module_name(path: &[String]) -> String {
    if path.is_empty() {
        "crate".into()
    } else {
        path.join("::")
    }
}

#[derive(Default)]
struct Graph {
    /// For each module, the modules that it imports, each with one example.
    edges: BTreeMap<String, BTreeMap<String, String>>,
}

impl Graph {
    fn add(&mut self, from: &[String], to: &[String], import: &Import) {
        let example = format!("{} uses {}", module_name(&import.from), import.written);
        let imported = self.edges.entry(module_name(from)).or_default();
        imported.entry(module_name(to)).or_insert(example);
    }

    fn circles(&self) -> Vec<Circle> {
        let starts = self.edges.keys();
        let routes = starts.filter_map(|start| self.shortest_circle(start));
        routes.map(|route| self.describe(route)).collect()
    }

    /// Searches breadth first for a way back to `start`.
    fn shortest_circle<'a>(&'a self, start: &'a str) -> Option<Vec<&'a str>> {
        let mut seen = BTreeSet::new();
        let mut routes = VecDeque::from([vec![start]]);
        while let Some(route) = routes.pop_front() {
            let Some(imported) = self.edges.get(*route.last()?) else {
                continue;
            };
            for next in imported.keys() {
                if next == start {
                    return Some(route);
                }
                if seen.insert(next) {
                    routes.push_back([&route[..], &[next.as_str()]].concat());
                }
            }
        }
        None
    }

    fn describe(&self, mut route: Vec<&str>) -> Circle {
        // A circle is found once from each of its modules, and has to read the same each time.
        let first = (0..route.len()).min_by_key(|&index| route[index]).unwrap();
        route.rotate_left(first);
        route.push(route[0]);
        let example = |step: &[&str]| self.edges[step[0]][step[1]].clone();
        Circle {
            route: route.join(" → "),
            examples: route.windows(2).map(example).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes the name and the text of each file of a made-up crate.
    fn routes(files: &[(&str, &str)]) -> Vec<String> {
        let read_file = |path: &Path| {
            let (_, text) = files.iter().find(|(name, _)| Path::new(name) == path)?;
            Some(text.to_string())
        };
        let circles = find(Path::new("lib.rs"), &read_file);
        circles.into_iter().map(|circle| circle.route).collect()
    }

    /// `b` imports `a`, so there is a circle exactly if the given text of `a` imports `b`.
    fn routes_with_a(text: &str) -> Vec<String> {
        routes(&[
            (
                "lib.rs",
                "mod a; mod b; pub use b::B as Alias; pub use b::*;",
            ),
            ("a.rs", &format!("pub struct A; {text}")),
            (
                "b.rs",
                "use crate::a::A; pub struct B; pub fn make() {} generated!();",
            ),
        ])
    }

    #[test]
    fn every_way_to_name_an_item_is_an_import() {
        for text in [
            "use crate::b::B;",
            "use super::{b::{B as Other}};",
            "use crate::Alias;",
            "use crate::make;",
            "use crate::b::Generated;",
            "use crate::b; fn f() { b::make() }",
            "use crate::b::{self as other}; fn f() { other::make() }",
            "use crate::b::*; fn f() { make() }",
            "pub use crate::b::B; fn f(_: B) {}",
            "fn f(_: Vec<crate::b::B>) {}",
            "fn f() { use crate::b::B; }",
            "fn f() { json!({\"key\": [crate::b::make()]}); }",
            "macro_rules! m { () => { $crate::b::make() } }",
            "mod inline { use super::super::b::B; }",
        ] {
            assert_eq!(routes_with_a(text), ["a → b → a"], "{text}");
        }
    }

    #[test]
    fn re_exports_and_tests_are_not_imports() {
        for text in [
            "pub use crate::b::B;",
            "pub(crate) use crate::b::*;",
            "#[cfg(test)] use crate::b::B;",
            "#[cfg(test)] mod tests { use crate::b::B; }",
            "impl A { #[cfg(test)] fn f(_: crate::b::B) {} }",
            "use other_crate::b::B;",
            "use crate::b::*; fn f(a: A) { println!(\"crate::b::B\", a.make()) }",
        ] {
            assert_eq!(routes_with_a(text), [""; 0], "{text}");
        }
    }

    #[test]
    fn a_parent_and_its_child_are_a_circle_only_if_each_uses_the_other() {
        let with_parent = |text| {
            routes(&[
                ("lib.rs", text),
                ("run.rs", "use super::Shared; pub fn run() {}"),
            ])
        };
        assert_eq!(
            with_parent("mod run; pub use run::run; struct Shared;"),
            [""; 0]
        );
        assert_eq!(
            with_parent("mod run; struct Shared; fn main() { run::run() }"),
            ["crate → run → crate"]
        );
    }

    #[test]
    fn a_circle_of_three_files_is_reported_once() {
        let found = routes(&[
            ("lib.rs", "mod a; mod b; mod c; mod outside;"),
            ("a.rs", "pub struct A(crate::c::C);"),
            ("b.rs", "pub struct B(crate::a::A);"),
            ("c.rs", "pub struct C(crate::b::B);"),
            ("outside.rs", "use crate::a::A;"),
        ]);
        assert_eq!(found, ["a → c → b → a"]);
    }

    #[test]
    fn folders_can_be_a_circle_although_their_files_are_not() {
        let found = routes(&[
            ("lib.rs", "mod node;"),
            ("node.rs", "mod host; mod inventory;"),
            (
                "node/host/mod.rs",
                "mod nvml; mod paths; pub use paths::Paths;",
            ),
            ("node/host/nvml.rs", "use crate::node::inventory::Gpu;"),
            ("node/host/paths.rs", "pub struct Paths;"),
            ("node/inventory.rs", "pub struct Gpu(super::host::Paths);"),
        ]);
        assert_eq!(found, ["node::host → node::inventory → node::host"]);
    }
}
