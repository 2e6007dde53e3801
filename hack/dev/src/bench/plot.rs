//! The packing results as SVG. Dots, not bars, because the axis does not start at zero.

type Group = (String, [(&'static str, Option<f64>); 4]);

const COLOURS: [&str; 4] = ["#777777", "#d55e00", "#0072b2", "#56b4e9"];
const ROW: usize = 18;

fn x(percent: f64) -> f64 {
    300.0 + (percent.max(80.0) - 80.0) * 20.0
}

pub fn dots(groups: &[Group]) -> String {
    let bottom = 40 + groups.len() * 5 * ROW;
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{}" font-family="sans-serif" font-size="12">"#,
            bottom + 24
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        r#"<text x="10" y="20" font-weight="bold">GPUs allocated at 130% load</text>"#.into(),
    ];
    for percent in [80.0, 85.0, 90.0, 95.0, 100.0] {
        let (x, y) = (x(percent), bottom + 14);
        lines.push(format!(r##"<path d="M{x} 34V{bottom}" stroke="#ddd"/><text x="{x}" y="{y}" text-anchor="middle">{percent}%</text>"##));
    }
    for (at, (trace, results)) in groups.iter().enumerate() {
        let (top, trace) = (50 + at * 5 * ROW, trace.replace(['<', '&'], "_"));
        lines.push(format!(
            r#"<text x="10" y="{}" font-weight="bold">{trace}</text>"#,
            top + 4
        ));
        for (row, ((label, value), colour)) in results.iter().zip(COLOURS).enumerate() {
            let Some(value) = value else { continue };
            let (x, y) = (x(*value), top + row * ROW);
            lines.push(format!(
                r#"<text x="120" y="{}">{label}</text><circle cx="{x:.1}" cy="{y}" r="5" fill="{colour}"/>"#,
                y + 4
            ));
            lines.push(format!(
                r#"<text x="{:.1}" y="{}">{value:.2}</text>"#,
                x + 9.0,
                y + 4
            ));
        }
    }
    lines.join("\n") + "\n</svg>\n"
}
