//! This file finds the price of a model of GPU.

use std::str::FromStr;

#[derive(Clone)]
pub struct Price {
    words: Vec<String>,
    per_hour: f64,
}

fn words(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_alphanumeric());
    words
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

impl FromStr for Price {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (model, price) = text.rsplit_once('=').unwrap_or_default();
        let words = words(model);
        match price.trim().parse::<f64>() {
            Ok(per_hour) if (0.0..1e12).contains(&per_hour) && !words.is_empty() => {
                Ok(Self { words, per_hour })
            }
            _ => Err("write a model and the price of an hour, such as t4=0.35".into()),
        }
    }
}

/// A product's name has to have each word of the model, so `a10` is no `A100`. The most words win.
pub fn per_hour(prices: &[Price], product: &str) -> Option<f64> {
    let product = words(product);
    let matching = prices
        .iter()
        .filter(|price| price.words.iter().all(|word| product.contains(word)));
    Some(matching.max_by_key(|price| price.words.len())?.per_hour)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_exact_model_gives_the_price() {
        let prices = ["a100 80gb=4", "A100 = 3", "a10=1"].map(|text| text.parse().unwrap());
        assert_eq!(per_hour(&prices, "NVIDIA A100-SXM4-80GB"), Some(4.0));
        assert_eq!(per_hour(&prices, "NVIDIA A100-SXM4-40GB"), Some(3.0));
        assert_eq!(per_hour(&prices, "NVIDIA A10G"), None);
        for text in ["t4", "=1", "t4=-1", "t4=NaN", "t4=0,35"] {
            assert!(text.parse::<Price>().is_err(), "{text}");
        }
    }
}
