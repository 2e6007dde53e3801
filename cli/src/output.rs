//! Tables, colour, JSON and YAML.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
    Wide,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Colour {
    #[default]
    Plain = 0,
    Bold = 1,
    Red = 31,
    Green = 32,
    Yellow = 33,
}

#[derive(Clone, Default)]
pub struct Cell(String, Colour);

/// Product names and messages come from outside, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn cell(text: impl ToString) -> Cell {
    Cell(printable(&text.to_string()), Colour::Plain)
}

impl Cell {
    pub fn coloured(self, colour: Colour) -> Self {
        Self(self.0, colour)
    }
}

#[derive(Clone, Copy)]
pub struct Style {
    pub wide: bool,
    pub colour: bool,
}

impl Style {
    /// Rows may be shorter than the header.
    pub fn table(self, header: &[&str], rows: Vec<Vec<Cell>>) -> String {
        let rows: Vec<Vec<Cell>> = [header.iter().map(cell).collect()]
            .into_iter()
            .chain(rows)
            .collect();
        let width = |at: usize| {
            rows.iter()
                .filter_map(|row| row.get(at))
                .map(|cell| cell.0.chars().count())
                .max()
                .unwrap_or(0)
        };
        let widths: Vec<usize> = (0..header.len()).map(width).collect();
        let line = |row: &Vec<Cell>| {
            let cells = row.iter().zip(&widths).map(|(Cell(text, colour), width)| {
                let padding = " ".repeat(width - text.chars().count() + 2);
                if self.colour && *colour != Colour::Plain {
                    format!("\x1b[{}m{text}\x1b[0m{padding}", *colour as u8)
                } else {
                    format!("{text}{padding}")
                }
            });
            format!("{}\n", cells.collect::<String>().trim_end())
        };
        rows.iter().map(line).collect()
    }
}

/// What a command has found. Its serialised form is a promise to users.
pub trait Report: Serialize {
    fn text(&self, style: Style) -> String;

    fn render(&self, format: Option<Format>) -> Result<String>
    where
        Self: Sized,
    {
        let colour = io::stdout().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Ok(match format {
            Some(Format::Json) => serde_json::to_string_pretty(self)? + "\n",
            Some(Format::Yaml) => serde_saphyr::to_string(self)?,
            _ => self.text(Style {
                wide: format.is_some(),
                colour,
            }),
        })
    }
}

pub fn write(text: &str) -> Result<()> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colour_does_not_shift_columns_and_outside_text_cannot_add_any() {
        let rows = vec![vec![cell("ok").coloured(Colour::Green), cell("\x1b[2Jx")]];
        assert_eq!(
            Style {
                wide: false,
                colour: true
            }
            .table(&["NAME", "B"], rows),
            "NAME  B\n\x1b[32mok\x1b[0m     [2Jx\n"
        );
    }
}
