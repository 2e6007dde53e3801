//! Follows each path that a module mentions to the file that defines the item.

use crate::modules::{Modules, Segments, joined};

/// One file's use of an item of another file. A file is named by its module's path.
pub struct Import {
    pub from: Segments,
    pub to: Segments,
    /// The path as the importing file writes it.
    pub written: String,
}

/// Lists the imports between the files of a crate.
pub fn between_files(modules: &Modules) -> Vec<Import> {
    let mut resolver = Resolver {
        modules,
        in_progress: Vec::new(),
    };
    let mut imports = Vec::new();
    for (name, module) in modules {
        for path in &module.mentioned {
            let Target::ItemIn(owner) = resolver.resolve(name, path, Prefer::Item) else {
                continue;
            };
            let file = &modules[&owner].file;
            if *file != module.file {
                imports.push(Import {
                    from: module.file.clone(),
                    to: file.clone(),
                    written: path.join("::"),
                });
            }
        }
    }
    imports
}

enum Target {
    /// Naming a module is no import yet, because its items may all be defined in other files.
    Module(Segments),
    ItemIn(Segments),
    /// Something of another crate, or a local variable.
    Elsewhere,
}

/// A module and a function can have the same name. In front of `::` the module is meant.
#[derive(Clone, Copy, PartialEq)]
enum Prefer {
    Module,
    Item,
}

struct Resolver<'a> {
    modules: &'a Modules,
    /// The names that are being looked up. Without it, `use clap::clap` or two globs that import
    /// each other would be followed for ever.
    in_progress: Vec<Segments>,
}

impl Resolver<'_> {
    fn resolve(&mut self, from: &[String], path: &[String], prefer: Prefer) -> Target {
        let mut current = from.to_vec();
        for (index, segment) in path.iter().enumerate() {
            let is_last = index + 1 == path.len();
            let prefer = if is_last { prefer } else { Prefer::Module };
            match segment.as_str() {
                "crate" => current.clear(),
                "self" => {}
                "super" => drop(current.pop()),
                name => match self.look_up(&current, name, prefer) {
                    Some(Target::Module(module)) => current = module,
                    Some(target) => return target,
                    None if index == 0 => return Target::Elsewhere,
                    // The code compiles, so a macro in that module has defined the name.
                    None => return Target::ItemIn(current),
                },
            }
        }
        Target::Module(current)
    }

    fn look_up(&mut self, module: &[String], name: &str, prefer: Prefer) -> Option<Target> {
        let full_name = joined(module, name);
        let child = self.modules.contains_key(&full_name);
        let child = child.then(|| Target::Module(full_name.clone()));
        if (child.is_some() && prefer == Prefer::Module) || self.in_progress.contains(&full_name) {
            return child;
        }
        let contents = &self.modules[module];
        if contents.defined.contains(name) {
            return Some(Target::ItemIn(module.to_vec()));
        }
        self.in_progress.push(full_name);
        let target = match contents.imports.get(name) {
            Some(path) => Some(self.resolve(module, path, prefer)),
            None => child.or_else(|| self.look_up_in_globs(module, name, prefer)),
        };
        self.in_progress.pop();
        target
    }

    fn look_up_in_globs(
        &mut self,
        module: &[String],
        name: &str,
        prefer: Prefer,
    ) -> Option<Target> {
        let modules = self.modules;
        modules[module].globs.iter().find_map(|glob| {
            match self.resolve(module, glob, Prefer::Module) {
                Target::Module(source) => self.look_up(&source, name, prefer),
                _ => None,
            }
        })
    }
}
