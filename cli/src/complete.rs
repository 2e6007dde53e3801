//! This module answers kubectl when it completes the plugin's arguments in a shell.
//!
//! kubectl runs a program named [`PROGRAM`], which can be a link to the plugin. It expects one
//! candidate on each line, followed by a directive of Cobra, its command-line library.

use clap::{Arg, Command};

pub const PROGRAM: &str = "kubectl_complete-tranche";
const OFFER_FILES: &str = ":0";
const OFFER_NO_FILES: &str = ":4";

/// The last of `words` is the one being typed, and may be empty.
pub fn answer(mut root: Command, words: &[String]) -> String {
    root.build();
    let (typed, earlier) = match words.split_last() {
        Some((typed, earlier)) => (typed.as_str(), earlier),
        None => ("", words),
    };
    let subcommand = earlier.iter().find_map(|word| root.find_subcommand(word));
    let command = subcommand.unwrap_or(&root);
    let flag = earlier
        .last()
        .and_then(|word| flag_with_value(command, word));
    let candidates = match flag {
        Some(flag) => possible_values(flag),
        None if typed.starts_with('-') => command.get_arguments().filter_map(long_form).collect(),
        None => subcommand_names(command),
    };

    let mut answer = String::new();
    for candidate in candidates.iter().filter(|each| each.starts_with(typed)) {
        answer += &format!("{candidate}\n");
    }
    let takes_any_value = flag.is_some() && candidates.is_empty();
    answer += if takes_any_value {
        OFFER_FILES
    } else {
        OFFER_NO_FILES
    };
    answer + "\n"
}

/// The flag that `word` names, if a value has to follow it.
fn flag_with_value<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| {
        let forms = [long_form(flag), short_form(flag)];
        flag.get_action().takes_values() && forms.iter().flatten().any(|form| form == word)
    })
}

fn long_form(flag: &Arg) -> Option<String> {
    Some(format!("--{}", flag.get_long()?))
}

fn short_form(flag: &Arg) -> Option<String> {
    Some(format!("-{}", flag.get_short()?))
}

fn possible_values(flag: &Arg) -> Vec<String> {
    let values = flag.get_possible_values();
    values.iter().map(|value| value.get_name().into()).collect()
}

fn subcommand_names(command: &Command) -> Vec<String> {
    let subcommands = command.get_subcommands();
    subcommands.map(|each| each.get_name().into()).collect()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::arguments::Cli;

    #[test]
    fn commands_flags_and_values_are_offered() {
        for (line, expected) in [
            ("do", "doctor\n:4\n"),
            ("top --wa", "--watch\n:4\n"),
            ("why -o j", "json\n:4\n"),
            ("plan -f ", ":0\n"),
        ] {
            let words: Vec<String> = line.split(' ').map(Into::into).collect();
            assert_eq!(answer(Cli::command(), &words), expected, "{line}");
        }
    }
}
