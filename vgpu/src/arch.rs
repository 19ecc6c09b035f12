//! The cards that the virtual GPU can stand in for.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Arch {
    /// An A100.
    #[default]
    #[serde(rename = "sm_80")]
    Sm80,
    /// An L40S or RTX 4090: it adds fp8, and has less shared memory.
    #[serde(rename = "sm_89")]
    Sm89,
}

impl Arch {
    pub const ALL: [Arch; 2] = [Arch::Sm80, Arch::Sm89];

    /// Ten times the compute capability.
    pub fn number(self) -> u32 {
        match self {
            Arch::Sm80 => 80,
            Arch::Sm89 => 89,
        }
    }

    pub fn multiprocessors(self) -> u32 {
        match self {
            Arch::Sm80 => 108,
            Arch::Sm89 => 128,
        }
    }

    /// The most that a block may ask for, in bytes.
    pub fn shared_per_block(self) -> u32 {
        match self {
            Arch::Sm80 => 163 << 10,
            Arch::Sm89 => 99 << 10,
        }
    }

    /// CUDA keeps 1 KiB for each block.
    pub fn shared_per_multiprocessor(self) -> u32 {
        self.shared_per_block() + 1024
    }
}

impl std::fmt::Display for Arch {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "sm_{}", self.number())
    }
}

impl std::str::FromStr for Arch {
    type Err = String;

    /// Reads `sm_80`, `sm80`, `80` or `8.0`.
    fn from_str(text: &str) -> Result<Arch, String> {
        let number = text.to_lowercase().trim().trim_start_matches("sm").replace(['_', '.'], "");
        Arch::ALL.into_iter().find(|arch| arch.number().to_string() == number).ok_or_else(|| {
            format!("the virtual GPU can be {}, not `{text}`", Arch::ALL.map(|arch| arch.to_string()).join(" or "))
        })
    }
}
