//! kubectl completes a plugin's words by running a program of this name, which can be a link to the
//! plugin.

use clap::Command;

pub const PROGRAM: &str = "kubectl_complete-tranche";
/// Cobra's directives: offer file names too, or do not.
const FILES: &str = ":0";
const NO_FILES: &str = ":4";

pub fn answer(mut root: Command, words: &[String]) -> String {
    root.build();
    let (last, before) = words
        .split_last()
        .map_or(("", words), |(last, before)| (last, before));
    let command = before
        .iter()
        .find_map(|word| root.find_subcommand(word))
        .unwrap_or(&root);
    let spellings = |flag: &clap::Arg| {
        [
            flag.get_long().map(|long| format!("--{long}")),
            flag.get_short().map(|short| format!("-{short}")),
        ]
    };
    let open = command.get_arguments().find(|flag| {
        flag.get_action().takes_values()
            && before
                .last()
                .is_some_and(|word| spellings(flag).contains(&Some(word.clone())))
    });
    let offers: Vec<String> = match open {
        Some(flag) => flag
            .get_possible_values()
            .iter()
            .map(|value| value.get_name().into())
            .collect(),
        None if last.starts_with('-') => command
            .get_arguments()
            .filter_map(|flag| Some(format!("--{}", flag.get_long()?)))
            .collect(),
        None => command
            .get_subcommands()
            .map(|command| command.get_name().into())
            .collect(),
    };
    let directive = if open.is_some() && offers.is_empty() {
        FILES
    } else {
        NO_FILES
    };
    offers
        .iter()
        .map(String::as_str)
        .filter(|offer| offer.starts_with(last))
        .chain([directive])
        .flat_map(|line| [line, "\n"])
        .collect()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn commands_flags_and_values_are_offered() {
        let answer = |line: &str| {
            super::answer(
                crate::Cli::command(),
                &line.split(' ').map(Into::into).collect::<Vec<_>>(),
            )
        };
        assert_eq!(
            ["do", "top --wa", "why -o j", "plan -f "].map(answer),
            ["doctor\n:4\n", "--watch\n:4\n", "json\n:4\n", ":0\n"]
        );
    }
}
