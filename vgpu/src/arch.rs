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
    /// An H100: it adds `wgmma`.
    #[serde(rename = "sm_90")]
    Sm90,
    /// An RTX 5090.
    #[serde(rename = "sm_120")]
    Sm120,
}

impl Arch {
    pub const ALL: [Arch; 4] = [Arch::Sm80, Arch::Sm89, Arch::Sm90, Arch::Sm120];

    /// Ten times the compute capability.
    pub fn number(self) -> u32 {
        match self {
            Arch::Sm80 => 80,
            Arch::Sm89 => 89,
            Arch::Sm90 => 90,
            Arch::Sm120 => 120,
        }
    }

    pub fn multiprocessors(self) -> u32 {
        match self {
            Arch::Sm80 => 108,
            Arch::Sm89 => 128,
            Arch::Sm90 => 132,
            Arch::Sm120 => 170,
        }
    }

    /// The most that a block may ask for, in bytes.
    pub fn shared_per_block(self) -> u32 {
        match self {
            Arch::Sm80 => 163 << 10,
            Arch::Sm89 | Arch::Sm120 => 99 << 10,
            Arch::Sm90 => 227 << 10,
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

    /// Reads `sm_90`, `sm_90a`, `sm90`, `90` or `9.0`.
    fn from_str(text: &str) -> Result<Arch, String> {
        let number = text.to_lowercase().trim().trim_start_matches("sm").trim_end_matches('a').replace(['_', '.'], "");
        Arch::ALL.into_iter().find(|arch| arch.number().to_string() == number).ok_or_else(|| {
            format!("the virtual GPU can be one of {}, not `{text}`", Arch::ALL.map(|arch| arch.to_string()).join(", "))
        })
    }
}
