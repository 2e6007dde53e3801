//! This module draws the results of the packing benchmark as SVG. It uses dots, because bars would
//! mislead on an axis that does not start at zero.

const COLOURS: [&str; 4] = ["#777777", "#d55e00", "#0072b2", "#56b4e9"];
const ROW_HEIGHT: usize = 18;
/// A group has one row for each dot, and an empty one.
const GROUP_HEIGHT: usize = 5 * ROW_HEIGHT;

#[derive(Clone, Copy)]
pub struct Dot {
    pub label: &'static str,
    /// Without a figure, the dot's row stays empty.
    pub percent: Option<f64>,
}

/// The results for one trace.
pub struct Group {
    pub trace: String,
    pub dots: [Dot; 4],
}

pub fn svg(groups: &[Group]) -> String {
    let bottom = 40 + groups.len() * GROUP_HEIGHT;
    let size = format!(r#"width="740" height="{}""#, bottom + 24);
    let font = r#"font-family="sans-serif" font-size="12""#;
    let mut lines = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>"#),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        heading(20, "GPUs allocated at 130% load"),
    ];
    for percent in [80.0, 85.0, 90.0, 95.0, 100.0] {
        lines.push(grid_line(percent, bottom));
    }
    for (index, group) in groups.iter().enumerate() {
        lines.extend(draw_group(group, 50 + index * GROUP_HEIGHT));
    }
    lines.join("\n") + "\n</svg>\n"
}

fn x_of(percent: f64) -> f64 {
    300.0 + (percent.max(80.0) - 80.0) * 20.0
}

fn heading(y: usize, text: &str) -> String {
    format!(r#"<text x="10" y="{y}" font-weight="bold">{text}</text>"#)
}

fn grid_line(percent: f64, bottom: usize) -> String {
    let x = x_of(percent);
    let y = bottom + 14;
    let line = format!(r##"<path d="M{x} 34V{bottom}" stroke="#ddd"/>"##);
    format!(r#"{line}<text x="{x}" y="{y}" text-anchor="middle">{percent}%</text>"#)
}

fn draw_group(group: &Group, top: usize) -> Vec<String> {
    let mut lines = vec![heading(top + 4, &group.trace.replace(['<', '&'], "_"))];
    for (row, dot) in group.dots.iter().enumerate() {
        let Some(percent) = dot.percent else { continue };
        let x = x_of(percent);
        let y = top + row * ROW_HEIGHT;
        let text_x = x + 9.0;
        let text_y = y + 4;
        let colour = COLOURS[row];
        let label = format!(r#"<text x="120" y="{text_y}">{}</text>"#, dot.label);
        lines.push(format!(
            r#"{label}<circle cx="{x:.1}" cy="{y}" r="5" fill="{colour}"/>"#
        ));
        lines.push(format!(
            r#"<text x="{text_x:.1}" y="{text_y}">{percent:.2}</text>"#
        ));
    }
    lines
}
